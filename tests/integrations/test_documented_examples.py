"""The examples of docs/integrations.md run."""

import pytest
from manual_pages import find_code_blocks
from paths import ROOT_DIRECTORY

PAGE_TEXT = (ROOT_DIRECTORY / "docs/integrations.md").read_text(encoding="utf-8")
MAX_CHANGED_LINES = 5


@pytest.mark.filterwarnings("ignore", "error::foreknow.ForeknowWarning")
@pytest.mark.parametrize("tool", ["Hugging Face", "Lightning", "scikit-learn"])
def test_the_example_runs_and_changes_at_most_five_lines(tool, encoder, tmp_path, monkeypatch):
    section = PAGE_TEXT.split(f"\n## {tool}")[1].split("\n## ")[0]
    code = "\n".join(block for language, block in find_code_blocks(section) if language == "python")
    assert 0 < code.count("# +") <= MAX_CHANGED_LINES
    monkeypatch.chdir(tmp_path)
    exec(code.replace("sentence-transformers/all-MiniLM-L6-v2", encoder), {"__name__": "page"})
