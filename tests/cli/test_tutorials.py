"""The commands of the tutorials run as written, with a tiny encoder."""

import re
import shutil
from pathlib import Path

import pytest
from manual_pages import find_code_blocks
from paths import EXAMPLES_DIRECTORY, ROOT_DIRECTORY


def run_tutorial(name, run, training_options=""):
    """Run a tutorial in a copy of its example directory, and return the output of each command."""
    shutil.copytree(EXAMPLES_DIRECTORY / name, ".", dirs_exist_ok=True)
    outputs = []
    for language, code in find_code_blocks((ROOT_DIRECTORY / "docs" / f"{name}.md").read_text(encoding="utf-8")):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.splitlines():
                command = line.removeprefix("foreknow ")
                outputs.append(run(f"{command} {training_options}" if command.startswith("train ") else command))
    return outputs


def test_the_tickets_tutorial_never_routes_an_unpaid_ticket_to_billing(run, encoder):
    *_, prediction_output = run_tutorial("tickets", run, f"--encoder {encoder} --epochs 3")
    rows = [line.split("\t") for line in prediction_output.splitlines()]
    assert [row[0] for row in rows] == [f"T-{number}" for number in range(101, 107)]
    assert {len(row) for row in rows} == {5}
    unpaid_ticket = run("predict model inbox.csv --top 8 --json")[-1]
    impossible_labels = {entry["label"] for entry in unpaid_ticket["top"] if entry["probability"] == 0}
    assert impossible_labels == {"Refund", "Double charge", "Invoice copy"}


def test_the_invoices_tutorial_predicts_exactly_one_total(run, encoder):
    *_, results = run_tutorial("invoices", run, f"--encoder {encoder} --epochs 3")
    assert [result["kept"] for result in results] == [{"id": f"mail-{number}"} for number in (1, 2, 3)]
    for result in results:
        (total,) = (span for span in result["spans"] if span["label"] == "TOTAL")
        assert re.fullmatch(r"\d+\.\d\d", total["text"])
    assert run("evaluate model export.json --json")[0]["broken"] == 0


def test_the_voices_tutorial_answers_and_updates(run, encoder):
    _, answer_output, update_output, _ = run_tutorial("voices", run, f"--encoder {encoder} --epochs 1")
    assert answer_output
    assert "(+2)" in update_output
    assert Path("evidence.png").read_bytes().startswith(b"\x89PNG")


def test_the_spring_tutorial_recovers_the_constants(run):
    discover_output, solve_output, _, prediction_output, compare_output = run_tutorial("spring", run)
    assert re.match(r"x_tt = -(3\.9|4\.0)\d*\*x - 0\.(29|30)\d*\*x_t\n", discover_output)
    constant_rows = [line.split() for line in solve_output.splitlines() if line.endswith((" k", " c"))]
    assert {row[-1]: float(row[0]) for row in constant_rows} == pytest.approx({"k": 4, "c": 0.3}, abs=0.02)
    assert len(prediction_output.splitlines()) == 3
    assert "paired seeds" in compare_output
