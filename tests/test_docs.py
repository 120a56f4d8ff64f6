"""The manual builds, is current, and has examples that run. `cli/test_tutorials.py` runs the tutorials."""

import doctest
import re
import runpy
from importlib import import_module

import pytest
import typer
from manual_pages import read_python_blocks
from mkdocs.commands.build import build
from mkdocs.config import load_config
from paths import ROOT_DIRECTORY

import foreknow as fk
from foreknow import physics
from foreknow.cli.app import build_app

DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
PAGES_TESTED_ELSEWHERE = {"deployment", "extending", "integrations", "voices"}
EXAMPLE_PAGES = [
    page
    for page in [ROOT_DIRECTORY / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
    if page.stem not in PAGES_TESTED_ELSEWHERE and read_python_blocks(page)
]
PUBLIC_NAMES = [
    *(f"{module.__name__}.{name}" for module in (fk, physics) for name in module.__all__),
    "foreknow.integrations.huggingface.RulesTrainer",
    "foreknow.integrations.lightning.LearnConfidences",
    "foreknow.integrations.lightning.RulesLoss",
    "foreknow.integrations.sklearn.RulesClassifier",
]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_python_blocks(page)), {})


@pytest.mark.parametrize("qualified_name", PUBLIC_NAMES)
def test_docstring_examples_print_their_documented_output(qualified_name, tmp_path, monkeypatch):
    module_name, _, name = qualified_name.rpartition(".")
    value = getattr(import_module(module_name), name)
    assert value.__doc__
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False)
    for example in doctest.DocTestFinder().find(value, name, globs={}):
        assert runner.run(example).failed == 0


def test_the_manual_builds_without_broken_links(tmp_path):
    build(load_config(str(ROOT_DIRECTORY / "mkdocs.yml"), site_dir=str(tmp_path)))
    assert "--min-probability" in (tmp_path / "commands/index.html").read_text(encoding="utf-8")
    assert "foreknow.Learned(critic" in (tmp_path / "api/index.html").read_text(encoding="utf-8")


def test_the_options_page_matches_the_configs():
    expected_text = runpy.run_path(str(ROOT_DIRECTORY / "scripts/manual.py"))["format_options_page"]()
    committed_text = (DOCS_DIRECTORY / "options.md").read_text(encoding="utf-8")
    assert committed_text == expected_text, "Run `python scripts/manual.py` to regenerate docs/options.md."


def test_every_public_name_and_command_is_listed():
    expected_names_by_page = {
        "api": [*fk.__all__, *physics.__all__],
        "commands": typer.main.get_command(build_app()).commands,
    }
    for page, names in expected_names_by_page.items():
        text = (DOCS_DIRECTORY / f"{page}.md").read_text(encoding="utf-8")
        assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("file_name", ["README.md", "CONTRIBUTING.md"])
def test_links_outside_the_site_name_existing_files(file_name):
    paths = re.findall(r"\]\(([^):#]+)[)#]", (ROOT_DIRECTORY / file_name).read_text(encoding="utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT_DIRECTORY / path).exists()] == []
