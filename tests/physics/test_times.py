"""The time column is found by name, and gives elapsed time however it is written."""

import json

import numpy as np
import pandas as pd
import pytest
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.io.clock import TimeEncoding, open_timed_chunks, read_times, read_training_times
from foreknow.io.columns import read_table
from foreknow.io.grids import read_grids
from foreknow.physics.language.problem import read_problem
from foreknow.physics.pinn.measurements import Measurements, read_points

HOURS = np.arange(60) / 6
TEMPERATURES = 20 + 60 * np.exp(-HOURS / 2)
EVENING = pd.Timestamp("2023-12-31 21:00") + pd.to_timedelta(HOURS * 60, "min").round("s")
COOLING = {"equations": ["T_t = 10 - k*T"], "constants": {"k": "?"}, "time_unit": "hours"}


def read_training(cells, unit="hours", column="time", **other_columns):
    return read_training_times(read_table({column: cells, **other_columns}), column, unit, list(other_columns))


def read_later(cells, clock, column="time", is_forecast=True):
    return read_times(read_table({column: cells}), column, clock, is_forecast=is_forecast).tolist()


def write_csv(path, columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "times",
    [
        {"time": HOURS},
        {"Time (h)": HOURS},
        {"time": EVENING.strftime("%H:%M")},
        {"time": EVENING.strftime("%I:%M:%S %p")},
        {"timestamp": EVENING.strftime("%Y%m%d%H%M")},
        {"Date": (45291.875 + HOURS / 24).round(8)},
        {"Date": EVENING.strftime("%d/%m/%Y"), "Time": EVENING.strftime("%H:%M")},
        {"date": EVENING.strftime("%Y%m%d"), "time": EVENING.strftime("%H:%M")},
        {"date": (pd.Timestamp("2024-10-26 21:00Z") + (EVENING - EVENING[0])).tz_convert("Europe/Oslo")},
    ],
)
def test_discover_finds_the_cooling_law(tmp_path, times):
    result = fk.discover(write_csv(tmp_path / "cooling.csv", {"T": TEMPERATURES} | times), time_unit="hours")
    assert list(result.equations) == ["T_t"]
    coefficients = {term["term"]: term["coefficient"] for term in result.terms["T_t"] if term["coefficient"]}
    assert coefficients == pytest.approx({"1": 10, "T": -0.5}, rel=1e-3)


def test_temperature_is_never_time(tmp_path):
    path = write_csv(tmp_path / "data.csv", {"T": TEMPERATURES, "elapsed": HOURS})
    for run in (fk.discover, lambda data: fk.train("forecast", data)):
        with pytest.raises(fk.ForeknowError, match="`time`"):
            run(path)
    with pytest.raises(fk.ForeknowError, match="lacks the column 't'"):
        fk.solve(COOLING | {"domain": {"t": [0, 100]}}, path)
    grids = read_grids({"time": HOURS, "x": HOURS[:20], "T": np.outer(TEMPERATURES, HOURS[:20])}, ["t", "x"])
    assert (grids.time, grids.fields) == ("time", ["T"])
    assert read_problem({"equations": ["u_t = laplace(u)"], "domain": {"T": [0, 1], "t": [0, 1]}}).scope.time == "t"


def test_forecast_continues_past_midnight(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, 60)
    path = write_csv(tmp_path / "data.csv", {"time": EVENING.strftime("%H:%M"), "T": TEMPERATURES + noise})
    model = fk.train("forecast", path, equations=COOLING, out=tmp_path / "model")
    assert model.report["constants"]["k"]["value"] == pytest.approx(0.5, rel=0.01)
    (row,) = fk.load(tmp_path / "model").predict(write_csv(tmp_path / "later.csv", {"time": ["07:30"], "T": [None]}))
    assert row["prediction"]["T"] == pytest.approx(20 + 60 * np.exp(-10.5 / 2), abs=0.05)


def test_solve_reads_times_past_midnight(tmp_path):
    problem = COOLING | {"domain": {"t": [0, 10]}}
    table = read_points(write_csv(tmp_path / "data.csv", {"T": TEMPERATURES, "time": EVENING.time}), ["t"], {"T"})
    (sensor,) = Measurements(read_problem(problem, list(table.cells)), table).sensors
    assert sensor.points["t"] == pytest.approx(HOURS)
    assert sensor.values == pytest.approx(TEMPERATURES)


def test_solve_reads_every_trajectory_and_the_dates_of_arrays():
    arrays = {"t": EVENING.to_numpy(), "x": HOURS[:9], "u": np.ones((2, 60, 9))}
    table = read_points(arrays, ["t", "x"], {"u"})
    problem = {"equations": ["u_t = u_xx"], "domain": {"t": [0, 10], "x": [0, 2]}, "time_unit": "hours"}
    measurements = Measurements(read_problem(problem, list(table.cells)), table)
    assert len(table) == 2 * 60 * 9
    assert measurements.time_encoding.origin == EVENING[0].timestamp()
    assert np.unique(measurements.sensors[0].points["t"]) == pytest.approx(HOURS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["23:00", "00:00", "01:00"], [0, 1, 2]),
        (["01:00", "00:00", "23:00"], [2, 1, 0]),
        (["00:00", "23:00", "02:00", "01:00"], [1, 0, 3, 2]),
        (["18:00", "02:00", "10:00", "18:00", "02:00"], [0, 8, 16, 24, 32]),
        (["06:00", "07:00", "22:00"], [0, 1, 16]),
        (["10:00", "12:00", "11:00"], [0, 2, 1]),
        (pd.to_timedelta([0, 30, 1], "h"), [0, 30, 1]),
        ([20231231, 20240101, 20240301], [0, 24, 24 * 61]),
        (["202312", "202401", "202402"], [0, 24 * 31, 24 * 62]),
        ([20000100, 20000150, 20000200], [20000100, 20000150, 20000200]),
    ],
)
def test_elapsed_hours(cells, expected):
    assert read_training(cells)[0].tolist() == expected


def test_each_series_passes_midnight_separately():
    times = ["16:00", "22:00", "04:00", "10:00"] * 3
    assert read_training(times, x=np.repeat([1, 2, 3], 4))[0].tolist() == [0, 6, 12, 18] * 3
    times = ["23:00", "00:00", "01:00", "00:00", "01:00", "02:00"]
    assert read_training(times, x=np.repeat([1, 2], 3))[0].tolist() == [0, 1, 2, 1, 2, 3]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (sorted(EVENING.strftime("%H:%M")), "had been sorted"),
        (["11:30", "12:00", "12:30", "1:00", "1:30"], "row 4: .* AM and PM"),
        (pd.date_range("2024-03-31", periods=9, freq="30min", tz="Europe/Oslo").tz_localize(None), "row 5: .*daylight"),
        (pd.date_range("2024-11-03", periods=9, freq="30min", tz="US/Eastern").tz_localize(None), "row 5: .*daylight"),
        (["2024-01-01 10:00+01:00", "2024-01-01 11:00"], "row 2: .* no UTC offset"),
        (["2024-01-01", ""], "row 2: 'date' is blank"),
        ([31122023, 1012024], "not a date of the form YYYYMMDD"),
    ],
)
def test_unknown_elapsed_time_is_refused(cells, message):
    with pytest.raises(fk.ForeknowError, match=message):
        read_training(cells, column="date")


def test_prediction_uses_the_training_format():
    def store(clock):
        return TimeEncoding(*json.loads(json.dumps(clock)))

    day_first = store(read_training(["30/01/2024", "31/01/2024"], "days")[1])
    assert read_later(["01/02/2024"], day_first) == read_later([20240201], day_first) == [2]
    serial = store(read_training([45291, 45292], None, "date")[1])
    assert read_later([45294], serial, "t") == read_later(["2024-01-03"], serial) == read_later([3], serial) == [3]
    night = store(read_training(["22:00", "00:00", "02:00"])[1])
    assert read_later(["01:00"], night, is_forecast=False) == [3]
    two_days = store(read_training(["00:00", "08:00", "16:00"] * 2)[1])
    assert read_later(["00:00", "08:00"], two_days) == [48, 56]
    with pytest.raises(fk.ForeknowError, match="more than once"):
        read_later(["08:00"], two_days, is_forecast=False)
    with pytest.raises(fk.ForeknowError, match="which had dates"):
        read_later(["08:00"], day_first)


def test_format_1_clocks_keep_their_meaning():
    assert read_later(["23:00", "01:00"], TimeEncoding(pd.Timestamp("1900-01-01 00:30").timestamp(), "hours")) == [
        22.5,
        0.5,
    ]
    assert read_later([20231231, 45291], None, "date") == [20231231, 45291]
    with pytest.raises(fk.ForeknowError, match="trained on numeric times"):
        fk.load(STORED_DIRECTORY / "format-1-forecast").predict({"t": ["2024-01-01"]})


def test_a_streamed_file_has_one_order_of_day_and_month(tmp_path, monkeypatch):
    for module in ("columns", "clock"):
        monkeypatch.setattr(f"foreknow.io.{module}.CHUNK_SIZE", 7)
    dates = pd.date_range("2024-01-01", periods=60, freq="h").append(pd.DatetimeIndex(["2024-01-20"]))
    path = write_csv(tmp_path / "dates.csv", {"date": dates.strftime("%m/%d/%Y %H:%M"), "x": 1})
    clock = TimeEncoding(dates[0].timestamp(), "hours", "%d %m %Y")
    parts = list(open_timed_chunks(path, ["t"], "t", clock)())
    assert len(parts) > 1
    assert [time for part in parts for time in read_times(part, "date", clock)] == [*range(60), 19 * 24]


def test_files_share_one_time_unit(tmp_path):
    paths = []
    for minutes in (10, 5):
        elapsed = pd.to_timedelta(minutes * np.arange(60), "min")
        columns = {"date": EVENING[0] + elapsed, "u": np.exp(-3 * elapsed.total_seconds() / 86400)}
        paths.append(write_csv(tmp_path / f"{minutes}.csv", columns))
    assert fk.discover(paths).lines == ["u_t = -3.0*u"]


def test_equal_space_axes_need_a_layout():
    arrays = {"t": HOURS[:3], "x": HOURS[:4], "y": HOURS[:4], "u": np.arange(48.0).reshape(3, 4, 4)}
    with pytest.raises(fk.ForeknowError, match="layout=.t,x,y"):
        read_grids(arrays, ["t", "x", "y"])
    assert read_grids(arrays, ["t", "x", "y"], layout=["t", "y", "x"]).grids[0].values[0, 0, 1, 0] == 1
