"""`predict` reads a file in parts, with the results of reading it whole, and in memory that does not grow."""

import datetime
import tracemalloc
from collections import deque

import numpy as np
import pytest
from graph_samples import build_community_graph
from paths import STORED_DIRECTORY
from samples import drop_columns, write_csv

import foreknow as fk
from foreknow.io import clock, columns


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (columns, clock):
        monkeypatch.setattr(module, "CHUNK_SIZE", 7)


def simulate_swings(runs, times, seed=0):
    rng = np.random.default_rng(seed)
    phases = rng.uniform(0, 6, runs)
    return [
        {"run": f"r{run}", "t": step / 4, "x": np.cos(step / 4 + phases[run]) + rng.normal(0, 0.01)}
        for run in range(runs)
        for step in range(times - 3 * run)
    ]


@pytest.fixture(scope="module")
def forecaster():
    return fk.train("forecast", simulate_swings(4, 40), equations="x_tt = -x")


def collect_numbers(results):
    return np.array([[*row["prediction"].values(), *row["interval"]["x"], row["state"]["x"]] for row in results])


@pytest.mark.parametrize("order", ["run", "t", "x"])
def test_each_trajectory_is_forecast_as_if_it_stood_alone(forecaster, order):
    """Whether trajectories follow each other, take turns or are shuffled, and with blanks over a part's end."""
    rows = sorted(simulate_swings(4, 20, 1), key=lambda row: row[order])
    rows = [row | {"x": "" if 1 < row["t"] < 3.5 else row["x"]} for row in rows if row["t"] != 2]
    predictions = collect_numbers(forecaster.predict(write_csv("rows.csv", rows), explain=True))
    for run in ("r0", "r3"):
        indices = [index for index, row in enumerate(rows) if row["run"] == run]
        assert predictions[indices] == pytest.approx(
            collect_numbers(forecaster.predict([rows[index] for index in indices], explain=True))
        )


def test_a_forecast_goes_on_from_training_through_the_parts():
    model = fk.load(STORED_DIRECTORY / "format-1-forecast")
    rows = [{"t": step / 2} for step in range(2, 40)]
    predictions, expected = (
        collect_numbers(model.predict(data, explain=True)) for data in (write_csv("rows.csv", rows), rows)
    )
    assert predictions == pytest.approx(expected) and predictions[:, 0] == pytest.approx(
        np.exp(-np.arange(2, 40) / 20), abs=0.01
    )


def test_a_later_part_tells_whether_the_day_comes_first():
    days = [datetime.date(2024, 3, 1) + datetime.timedelta(day) for day in range(20)]
    start = clock.TimeEncoding(datetime.datetime(2024, 3, 1, tzinfo=datetime.UTC).timestamp(), "days")

    def read(dates):
        path = write_csv("dates.csv", [{"Date": date, "x": 1} for date in dates])
        return [
            time for part in clock.open_timed_chunks(path, ["t"], "t", start)() for time in part.parse_numbers("Date")
        ]

    assert read(f"{day:%d/%m/%Y}" for day in days) == read(f"{day:%m/%d/%Y}" for day in days) == list(range(20))
    with pytest.raises(fk.ForeknowError, match="line 2: .* day or the month first"):
        read(f"{day:%d/%m/%Y}" for day in days[:12])
    with pytest.raises(fk.ForeknowError, match="line 22: 'soon'"):
        read([*days, "soon"])


def test_a_solution_is_read_in_parts():
    model = fk.load(STORED_DIRECTORY / "format-1-solve")
    rows = [{"t": 0.5, "x": index / 10} for index in range(30)]
    predictions = [row["prediction"]["u"] for row in model.predict(write_csv("rows.csv", rows))]
    assert predictions == pytest.approx(np.exp(-0.5) * np.sin(np.arange(30) / 10), abs=1e-3)
    with pytest.raises(fk.ForeknowError, match="line 32: t = 9, x = 0 is outside"):
        model.predict(write_csv("rows.csv", [*rows, {"t": 9, "x": 0}]))


def test_a_node_has_the_same_features_in_every_row():
    edges, rows = build_community_graph()
    model = fk.train("nodes", rows[:45], facts=edges, features=drop_columns(rows, "label"), method="mlp", epochs=30)
    first, other = drop_columns(rows[:2], "label")
    moved = other | {"node": first["node"]}
    featureless = dict.fromkeys(first, "") | {"node": first["node"]}
    predictions = model.predict(write_csv("rows.csv", [featureless, other, moved, featureless]))
    assert [row["node"] for row in predictions] == ["n0", "n1", "n0", "n0"]
    assert len({row["probability"] for row in predictions}) == 1 and predictions[0] != model.predict([first])[0]
    with pytest.raises(fk.ForeknowError, match="line 3: .* for the same node at rows.csv, line 2"):
        model.predict(write_csv("rows.csv", [first, moved]))


@pytest.mark.parametrize("name", ["solve", "nodes", "forecast"])
def test_memory_does_not_grow_with_the_rows(name, monkeypatch, forecaster):
    monkeypatch.setattr(columns, "CHUNK_SIZE", 500)
    model = forecaster if name == "forecast" else fk.load(STORED_DIRECTORY / f"format-1-{name}")
    peaks = []
    for count in (1000, 1000, 5000):
        rows = [{"run": index // 25, "t": index % 25 / 25, "x": 0.5} for index in range(count)]
        write_csv("rows.csv", [{"node": model.facts.entities[0]}] * count if name == "nodes" else rows)
        tracemalloc.start()
        deque(model.stream("rows.csv"), 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 50 * 4000
