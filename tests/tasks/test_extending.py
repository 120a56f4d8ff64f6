"""The task that docs/extending.md builds works through Python and the command line."""

import re
import sys
from pathlib import Path

import pytest
from paths import ROOT_DIRECTORY

import foreknow as fk
from foreknow import tasks
from foreknow.tasks.registry import TASKS, TaskEntry

PAGE = (ROOT_DIRECTORY / "docs/extending.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def documented_task(tmp_path, monkeypatch):
    *file_blocks, registry_line = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    for block in file_blocks:
        path = tmp_path / block.splitlines()[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block, encoding="utf-8")
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path / "tasks")])
    name, *entry = re.findall(r'"(.*?)"', registry_line)
    monkeypatch.setitem(TASKS, name, TaskEntry(*entry))
    yield
    for module in [module for module in sys.modules if module.startswith(entry[0])]:
        del sys.modules[module]


def test_the_commands_print_what_the_page_shows(run):
    Path("stock.csv").write_text("x,y\n1,8\n2,6\n3,4\n")
    Path("later.csv").write_text("x\n4\n9\n")
    commands = re.findall(r"^\$ foreknow (.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE)
    assert len(commands) == 2
    for command, expected_output in commands:
        assert run(command) == expected_output
    assert run("evaluate model stock.csv --json") == [{"rmse": pytest.approx(0, abs=1e-9), "examples": 3}]
    assert "--lower-bound" in run("train estimate --help")


def test_options_are_validated():
    rows = [{"x": 0, "y": 1}, {"x": 1, "y": 0}]
    with pytest.raises(fk.ForeknowError, match="Did you mean 'lower_bound'"):
        fk.train("estimate", rows, lowerbound=0)
    with pytest.raises(fk.ForeknowError, match="does not support `explain`"):
        fk.train("estimate", rows).predict(rows, explain=True)
