"""Every Python example of the manual at commit 6b3a1c3 runs unchanged.

Each file in `released_examples` holds the blocks of one program, which share a namespace. The files are never edited.
"""

import shutil

import pytest
from manual_pages import read_python_blocks
from paths import ROOT_DIRECTORY, STORED_DIRECTORY

RELEASED_BLOCK_COUNT = 26
RELEASED_PROGRAMS = sorted((ROOT_DIRECTORY / "tests/released_examples").glob("*.md"))
CURRENT_PAGES = [ROOT_DIRECTORY / "README.md", *(ROOT_DIRECTORY / "docs").rglob("*.md")]
CURRENT_BLOCKS = {block for page in CURRENT_PAGES for block in read_python_blocks(page)}


def select_untested_blocks(path):
    """Return a program without the trailing blocks that the current manual has verbatim, since those run there."""
    blocks = read_python_blocks(path)
    while blocks and blocks[-1] in CURRENT_BLOCKS:
        blocks.pop()
    return blocks


def test_no_released_example_is_missing():
    assert sum(len(read_python_blocks(path)) for path in RELEASED_PROGRAMS) == RELEASED_BLOCK_COUNT


@pytest.mark.filterwarnings("ignore", "error::foreknow.ForeknowWarning")
@pytest.mark.parametrize("path", list(filter(select_untested_blocks, RELEASED_PROGRAMS)), ids=lambda path: path.stem)
def test_the_released_example_runs(path, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED_DIRECTORY / "format-1-answer", "model")  # The examples that load a model expect it here.
    monkeypatch.setenv("MODEL", "model")
    code = "\n".join(select_untested_blocks(path))
    exec(code.replace("sentence-transformers/all-MiniLM-L6-v2", encoder), {"__name__": "released_example"})
