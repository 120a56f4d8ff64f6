"""Directories of the checkout that tests read."""

from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[1]
EXAMPLES_DIRECTORY = ROOT_DIRECTORY / "examples"
STORED_DIRECTORY = ROOT_DIRECTORY / "tests" / "stored"
