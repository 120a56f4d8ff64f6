from foreknow.cli import main

main()
