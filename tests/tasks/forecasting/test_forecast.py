import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.cli import main
from foreknow.report.comparison import write_page
from foreknow.tasks.forecasting import demo

TIMES = 0.2 * np.arange(160)
SPRING = {"equations": ["x_t = v", "v_t = -k*x + ?"], "constants": {"k": "?"}}


def simulate_spring(times=TIMES, damping=0.05, seed=0):
    positions = np.exp(-damping * times) * np.cos(np.sqrt(2 - damping**2) * times)
    return {"t": times, "x": positions + np.random.default_rng(seed).normal(0, 0.01, len(times))}


@pytest.fixture(scope="module")
def model():
    return fk.train("forecast", simulate_spring(), equations=SPRING)


def test_network_learns_the_missing_damping(model):
    assert model.report["equations_used"]
    assert model.report["constants"]["k"]["value"] == pytest.approx(2, rel=0.02)
    assert model.report["sensor_noise"]["x"] == pytest.approx(0.01, rel=0.2)
    times = np.array([35.0, 10.0])
    predictions = model.predict({"t": times}, explain=True)
    assert [row["prediction"]["x"] for row in predictions] == pytest.approx(simulate_spring(times)["x"], abs=0.02)
    assert set(predictions[0]["state"]) == {"x", "v"}
    metrics = model.evaluate(simulate_spring(TIMES + 3, seed=1))
    assert metrics["rmse"] < 0.015
    assert 0.82 < metrics["coverage_90"] < 0.97
    assert model.evaluate(simulate_spring(TIMES[:30]), horizon=3)["horizon"] == 3


def test_prediction_depends_only_on_earlier_rows(model):
    rows = simulate_spring(TIMES[:30], seed=2)
    original = model.predict(rows)
    changed = model.predict(rows | {"x": np.where(np.arange(30) < 20, rows["x"], 5)})
    assert changed[:21] == original[:21]
    assert changed[21]["prediction"]["x"] > original[21]["prediction"]["x"] + 0.1


def test_declared_quantity_is_conserved():
    problem = {"equations": ["x_t = v", "v_t = ?"], "conserved": "2*x^2 + v^2"}
    model = fk.train("forecast", simulate_spring(TIMES[:70], damping=0), equations=problem)
    states = [row["state"] for row in model.predict({"t": [15.0, 20, 30]}, explain=True)]
    energies = [2 * state["x"] ** 2 + state["v"] ** 2 for state in states]
    assert np.ptp(energies) < 1e-9
    assert energies[0] == pytest.approx(2, rel=0.02)


def test_wrong_equations_are_not_used():
    with pytest.warns(fk.ForeknowWarning, match="set aside"):
        model = fk.train("forecast", simulate_spring(), equations="x_t = -x")
    assert model.report["confidence"] < 0.1
    assert model.evaluate(simulate_spring(seed=1))["rmse"] < 0.02


def test_pde_from_a_long_table_with_one_known_boundary(tmp_path):
    t, x = (coordinates.ravel() for coordinates in np.meshgrid(TIMES[:48], [0.3, 0.6, 1.0]))
    u = np.exp(-x) * np.sin(t - x) + np.random.default_rng(0).normal(0, 0.003, len(t))
    problem = {"equations": "u_t = a*u_xx", "conditions": "u(x=0) = sin(t)", "domain": {"x": [0, 1]}}
    model = fk.train("forecast", {"t": t, "x": x, "u": u}, equations=problem | {"constants": {"a": "?"}}, nodes=8)
    assert model.report["constants"]["a"]["value"] == pytest.approx(0.5, rel=0.1)
    model.validation_forecasts = None
    model.save(tmp_path / "model")
    (row,) = fk.load(tmp_path / "model").predict([{"t": 10.6, "x": 0.6}])
    assert row["prediction"]["u"] == pytest.approx(np.exp(-0.6) * np.sin(10), abs=0.02)


def test_comparison_states_both_errors(tmp_path):
    training_rows, test_rows = demo.simulate_pendulum()
    result = fk.compare("forecast", training_rows, equations=demo.EQUATIONS, test=test_rows, seeds=2)
    baseline_errors = np.array([metrics["relative_error"] for metrics in result.scores_without])
    knowledge_errors = np.array([metrics["relative_error"] for metrics in result.scores_with])
    assert result.verdict == "helps"
    assert min(result.with_knowledge) > 0.75
    assert result.without == [0, 0]
    assert result.with_knowledge == pytest.approx(1 - (knowledge_errors / baseline_errors) ** 2)
    expected = f"{baseline_errors.mean():.3g} standard deviations without the equations and "
    expected += f"{knowledge_errors.mean():.3g} with them, so the squared error is {result.gain.mean:.1%} lower"
    assert expected in str(result)
    write_page(result, tmp_path / "page.html")
    assert expected in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (simulate_spring(TIMES[:5]), {}, "too few points"),
        (simulate_spring(TIMES // 1), {}, "time is repeated"),
        (simulate_spring() | {"x": 0 * TIMES}, {}, "constant"),
        (simulate_spring(), {"equations": "y_t = -y"}, "No column"),
        (simulate_spring(), {"equations": "x_t^2 = x"}, "linear in x_t"),
        (simulate_spring(), {"equations": SPRING | {"horizon": 2.5}}, "horizon must be an integer .* got 2.5"),
        (simulate_spring(), {"nodes": 8}, "nodes=8 needs equations with a spatial axis"),
    ],
)
def test_invalid_input_is_refused(data, options, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.train("forecast", data, **{"equations": SPRING} | options)


def test_command_line_with_shuffled_dates(tmp_path, monkeypatch, capsys, model):
    monkeypatch.chdir(tmp_path)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(TIMES, "D").round("s")
    pd.DataFrame({"Date": dates, "X": simulate_spring()["x"]}).sample(frac=1).to_csv("spring.csv", index=False)
    Path("p.toml").write_text('equations = ["x_t = v", "v_t = -k*x + ?"]\n[constants]\nk = "?"')
    Path("later.csv").write_text("Date\n2024-02-05\n")
    for command in ("train forecast spring.csv --equations p.toml --out m", "predict m later.csv --json"):
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
    prediction = json.loads(capsys.readouterr().out.splitlines()[-1])["prediction"]
    assert prediction == pytest.approx(model.predict({"t": [35.0]})[0]["prediction"], abs=1e-4)
    assert Path("m/forecast.png").is_file()


def test_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    stored = fk.load(STORED_DIRECTORY / "format-1-forecast")
    stored.save(tmp_path / "model")
    for model in (stored, fk.load(tmp_path / "model")):
        rows = model.predict({"t": [5.25, 12.0, 13.0]})
        assert [row["prediction"]["x"] for row in rows] == pytest.approx(
            [0.591038914, 0.300999176, 0.272332336], rel=1e-7
        )
        assert rows[-1]["interval"]["x"] == pytest.approx([0.271296054, 0.273368619], rel=1e-7)
        assert model.report["constants"]["k"]["value"] == 0.1000843842068531


def test_format_1_time_encoding_is_migrated(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "format-1-forecast", tmp_path / "model")
    manifest = json.loads((directory / "model.json").read_text())
    manifest["layout"]["clock"] = [pd.Timestamp("2024-01-01").timestamp(), "days"]
    (directory / "model.json").write_text(json.dumps(manifest))
    model = fk.load(directory)
    assert model.predict({"t": ["2024-01-13"]}) == model.predict({"t": [12.0]})
