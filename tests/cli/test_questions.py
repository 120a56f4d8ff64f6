from pathlib import Path

from films import ARTICLES, DIRECTOR, FACTS, FILMS, build_questions
from samples import write_csv


def test_train_ask_and_update(run, encoder):
    Path("facts.txt").write_text("\n".join(map("|".join, FACTS)))
    Path("q.tsv").write_text(
        "\n".join(f"{r['question']}\t{'|'.join(r['answers'])}" for r in build_questions(FILMS[1:], 1))
    )
    write_csv("articles.csv", ARTICLES[:5])
    options = f"--encoder {encoder} --hops 1 --epochs 2 --out model"
    run(f"train answer q.tsv --facts facts.txt --documents articles.csv {options}")
    asked = f"ask model 'director of {FILMS[0]}'"
    assert f"{FILMS[0]} | director | {DIRECTOR[FILMS[0]]}" in run(f"{asked} --picture why.svg")
    assert DIRECTOR[FILMS[0]] in Path("why.svg").read_text()
    assert run("evaluate model q.tsv --json")[0]["hits_at_1"] > 0.95
    Path("new.csv").write_text(f"{FILMS[0]},director,$Ann_Lee^$ <b>")
    assert run(f"update model --remove --documents '{FILMS[0]}' --json")[0]["passages"] == 4
    assert "(+0)" in run("update model --replace --facts new.csv")
    assert run(f"{asked} --picture why.png --json")[0]["prediction"] == ["$Ann_Lee^$ <b>"]
    assert "No answer." in run("ask model 'director of Quux Quux' --picture none.png")
    assert "Give --facts" in run("update model", code=2)
    assert "Give --facts" in run("train answer q.tsv --out other", code=2)
