"""The equation language: its parser, symbols, and validated problems."""
