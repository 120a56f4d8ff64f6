"""A command never replaces what it could not write again, and exits cleanly."""

import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.report.overwriting import get_figure_metadata, has_signature

TRAIN_CLASSIFY = "train classify rows.csv --epochs 1 --out model"


def read_task_name():
    return Path("model/model.json").read_text().split('"name": "')[1].split('"')[0]


@pytest.fixture(autouse=True)
def training_rows(run):
    Path("rows.csv").write_text("age,label\n" + "".join(f"{age},{'ab'[age > 20]}\n" for age in range(40)))


def test_train_keeps_a_model_of_another_task(run):
    shutil.copytree(STORED_DIRECTORY / "format-1-link", "model")
    assert "task 'link', not 'classify'" in run(TRAIN_CLASSIFY, code=2)
    Path("decay.toml").write_text('equations = ["u_t = -u"]\nconditions = ["u(0) = 1"]\n[domain]\nt = [0, 1]\n')
    assert "task 'link', not 'solve'" in run("solve decay.toml --out model", code=2)
    assert read_task_name() == "link"
    run(f"{TRAIN_CLASSIFY} --overwrite")
    assert read_task_name() == "classify"
    run(TRAIN_CLASSIFY)


def test_train_keeps_an_updated_model(run, encoder):
    Path("facts.csv").write_text("ann,likes,bob\nbob,likes,cat\n")
    Path("new.csv").write_text("cat,likes,dog\n")
    train = f"train answer --facts facts.csv --encoder {encoder} --epochs 0.01 --hops 1 --out model"
    run(train)
    run(train)
    run("update model --facts new.csv")
    fk.load("model").save("model")
    assert "updated after training" in run(train, code=2)
    assert run("update model --facts new.csv --json")[0]["before"]["facts"] == 3
    run(f"{train} --overwrite")
    assert run("update model --facts new.csv --json")[0]["before"]["facts"] == 2


@pytest.mark.parametrize("name", ["vectors.csv", "vectors.tsv", "vectors.npz"])
def test_export_replaces_only_an_earlier_export(run, name):
    export = f"export {STORED_DIRECTORY / 'format-1-link'} {name}"
    np.savez(name, entities=[1]) if name.endswith("npz") else Path(name).write_text("entity,price\nann,3\n")
    original = Path(name).read_bytes()
    assert "--overwrite" in run(export, code=2)
    assert Path(name).read_bytes() == original
    run(f"{export} --overwrite")
    assert Path(name).read_bytes() != original
    run(export)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("index.html", "compare classify rows.csv --out index.html"),
        ("photo.png", "discover rows.csv --time age --plot photo.png"),
        ("paper.pdf", f"ask {STORED_DIRECTORY / 'format-1-answer'} who --picture paper.pdf"),
    ],
)
def test_pages_and_plots_keep_a_users_file(run, name, command):
    Path(name).write_text("my work")
    assert "foreknow did not write it" in run(command, code=2)
    assert Path(name).read_text() == "my work"


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_a_signed_figure_differs_from_any_other(name):
    figure = matplotlib.figure.Figure()
    figure.subplots().imshow(np.random.default_rng(0).random((99, 99)))
    figure.savefig(name)
    assert not has_signature(Path(name))
    figure.savefig(name, metadata=get_figure_metadata(name))
    assert has_signature(Path(name))


def test_a_command_exits_with_nothing_on_standard_error():
    Path("new.txt").write_text("Ann left Oslo\n")
    command = [sys.executable, "-m", "foreknow", "predict", STORED_DIRECTORY / "format-1-tag", "new.txt"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.startswith("Ann")
    assert process.stderr == ""
