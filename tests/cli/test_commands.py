import re
import subprocess
import sys
from pathlib import Path

import pytest
from paths import EXAMPLES_DIRECTORY
from samples import (
    ANIMAL_RULES,
    drop_columns,
    generate_animals,
    generate_loans,
    generate_sentences,
    write_conll,
    write_csv,
)


def test_help_imports_nothing_heavy():
    code = "import sys, foreknow.cli\ntry: foreknow.cli.main(['train', '--help'])\nfinally: print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--rules" in words and not {"torch", "numpy", "numba"} & set(words)


def test_a_command_freezes_its_imports_and_still_frees_garbage():
    code = """
import gc, weakref, foreknow.cli
try: foreknow.cli.main()
finally:
    class Cycle: pass
    gc.collect()
    cycle = Cycle(); cycle.own = cycle; kept = weakref.ref(cycle); del cycle
    gc.collect()
    print(gc.get_freeze_count() > 10 * len(gc.get_objects()), kept())"""
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["True", "None"]


def test_classify(run):
    write_csv("train.csv", generate_animals(160))
    write_csv("new.csv", drop_columns(generate_animals(40, seed=1, noise=2), "label"))
    Path("my.rules").write_text(ANIMAL_RULES)
    Path("more.rules").write_text(f"{ANIMAL_RULES}not car")
    assert run("train classify train.csv --rules my.rules --out model --epochs 5 --json")[0]["model"] == "model"
    assert len(run("predict model new.csv --json")) == len(run("predict model new.csv").splitlines()) == 40
    assert "line 5: not car" in run("predict model new.csv --rules more.rules --explain")
    assert run("evaluate model train.csv --json")[0]["accuracy"] > 0.7
    assert "network alone" in run("evaluate model train.csv")
    assert "lacks the column 'label'" in run("evaluate model new.csv", code=2)
    assert "Cannot read absent.csv" in run("predict model absent.csv", code=2)
    assert "paired seeds" in run("compare classify train.csv --rules my.rules --epochs 2 --seeds 2")
    assert Path("comparison.html").exists()


def test_tag(run, encoder):
    write_conll(Path("train.conll"), generate_sentences(40))
    Path("new.txt").write_text("Bob left for New York.\n\x1b[2J\n")
    rules = EXAMPLES_DIRECTORY / "transitions.rules"
    run(f"train tag train.conll --rules {rules} --out model --encoder {encoder} --epochs 30")
    first_line, *other_lines = run("predict model new.txt").splitlines()
    assert first_line == "Bob/B-PER left for New/B-LOC York/I-LOC ." and "\x1b" not in "".join(other_lines)


def test_check(run):
    write_csv("loans.csv", [*generate_loans(30), {"age": 3, "income": 0, "city": "", "label": "approved"}])
    Path("my.rules").write_text('age < 18 -> label != "approved"\n?: age < 0 -> label = "refused"')
    minors, idle = run("check my.rules loans.csv --json")[0]["rules"]
    count = sum(row["age"] < 18 for row in generate_loans(30))
    assert (minors["applies"], minors["holds"], minors["broken_at"], idle["applies"]) == (
        count + 1,
        count,
        ["loans.csv, line 32"],
        0,
    )
    assert "broken by 1 of 31 examples" in run("check my.rules loans.csv")
    Path("my.rules").write_text(
        'a -> b\na -> not b\nc or d\nlabel = "x" -> a\nforall i: tag[i] = "I" -> tag[i-1] = "I"'
    )
    assert run("check my.rules --json")[0]["never_hold"] == ["a", 'label = "x"', 'tag = "I"']
    Path("my.rules").write_text("a -> b\nc\na\nnot b")
    assert "these 3 hard rules" in run("check my.rules", code=2)


@pytest.mark.parametrize("path", sorted(EXAMPLES_DIRECTORY.glob("*.rules")), ids=lambda path: path.name)
def test_the_examples_are_sound(run, path):
    assert run(f"check {path} --json")[0]["never_hold"] == []


def test_a_mistake_gives_no_traceback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "foreknow", "train", "tags", "x", "--out", tmp_path],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"Error: Unknown task 'tags'. The tasks are .*\. Did you mean 'tag'\?\n", done.stderr)


def test_demo(run):
    (result,) = run("demo rules --json")
    assert result["gain"]["mean"] > 0 and result["exact_match"]["low"] > 0.03


def test_flags_may_precede_the_task(run):
    write_csv("train.csv", generate_animals(20))
    assert run("train --out tag --epochs=1 --json classify train.csv")[0]["model"] == "tag"
