"""The options that resolve an ambiguous file, and the alignment of predictions with rows."""

import json
from pathlib import Path

import pytest
from paths import STORED_DIRECTORY


@pytest.mark.parametrize(
    "command", ["train tag", "compare link", "predict", "evaluate", "check", "update", "solve", "discover", "infer"]
)
def test_each_command_that_reads_files_has_the_options(run, command):
    assert {"--encoding", "--sheet", "--decimal", "--date-order"} <= set(run(f"{command} --help").split())


def count_applications(run, options=""):
    (report,) = run(f"check my.rules table.csv --json {options}")
    return report["rules"][0]["applies"]


def test_a_rule_reads_each_column_in_its_own_format(run):
    Path("my.rules").write_text('mass > 100 -> label = "big"')
    Path("table.csv").write_text('mass,bays,label\n2.125,"4,5",small\n1.500,6,small\n320,7,big\n')
    assert count_applications(run) == 1
    assert count_applications(run, "--decimal ,") == 3
    Path("table.csv").write_text('mass,label\n"$1,250.00",big\n(300),small\n150%,small\n')
    assert count_applications(run) == 1


def test_an_ambiguous_column_stops_only_a_job_that_reads_it(run):
    Path("table.csv").write_text("mass;code;label\n320;52.000;big\n2;7.100;small\n")
    Path("my.rules").write_text('mass > 100 -> label = "big"')
    assert count_applications(run) == 1
    Path("my.rules").write_text('code > 100 -> label = "big"')
    assert "line 2: '52.000' in 'code'" in run("check my.rules table.csv", code=2)
    assert count_applications(run, "--decimal ,") == 2
    assert "decimal must be" in run("check my.rules table.csv --decimal x", code=2)


def test_predictions_stay_aligned_with_rows_that_are_blank(run):
    model = STORED_DIRECTORY / "format-1-table"
    row = json.loads((STORED_DIRECTORY / "format-1-table.json").read_text())["examples"][0]
    filled = ",".join(map(str, row.values()))
    blank = "," * (len(row) - 1)
    Path("rows.csv").write_text("\n".join([",".join(row), filled, blank, "", filled, blank, blank]))
    results = run(f"predict {model} rows.csv --json")
    assert [result["prediction"] is None for result in results] == [False, True, False]
    assert "line 5 is blank" in results[1]["error"]
    assert len(run(f"predict {model} rows.csv").splitlines()) == 3
    Path("rows.csv").write_text("\n".join([",".join(row), blank, "1", blank, blank, filled]))
    results = run(f"predict {model} rows.csv --keep-going --json")
    assert [result["prediction"] is None for result in results] == [True, True, True, True, False]
    assert "has 1 cell" in results[1]["error"]
