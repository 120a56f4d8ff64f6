import json
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import io
from scipy.integrate import solve_ivp

import foreknow as fk
from foreknow.cli import main
from foreknow.physics import SDE, Residual

TIMES = np.linspace(0, 4, 50)
POSITIONS = np.linspace(0, 2 * np.pi, 64, endpoint=False)


def solve_burgers(t=TIMES, x=POSITIONS):
    """u_t = -u*u_x + 0.1*u_xx, by the Cole-Hopf transform."""
    modes = [(k, a * np.exp(-0.1 * k * k * t[:, None])) for k, a in ((1, 0.7), (2, 0.15))]
    return sum(0.2 * k * a * np.sin(k * x) for k, a in modes) / (1 + sum(a * np.cos(k * x) for k, a in modes))


def integrate_ode(compute_rates, initial_state, times):
    return solve_ivp(compute_rates, (0, times[-1]), initial_state, "DOP853", times, rtol=1e-10, atol=1e-10).y


def get_coefficients(result, left_side):
    return {term["term"]: term["coefficient"] for term in result.terms[left_side] if term["coefficient"]}


def test_a_noisy_pde_in_any_units_gives_text_that_solve_reads():
    u = solve_burgers() + np.random.default_rng(0).normal(0, 0.01, (50, 64))
    result = fk.discover({"t": TIMES, "x": POSITIONS, "u": u}, "t", "x")
    assert get_coefficients(result, "u_t") == pytest.approx({"u*u_x": -1, "u_xx": 0.1}, rel=0.1)
    assert all(term["inclusion"] > 0.9 for term in result.terms["u_t"][:2])
    assert result.simulation.error < 0.2
    assert Residual(result.lines, axes="tx").fields == ["u"]
    scaled = fk.discover({"t": 1e-6 * TIMES, "x": 1e6 * POSITIONS, "u": 1e12 * u}, "t", "x")
    assert get_coefficients(scaled, "u_t")["u_xx"] == pytest.approx(
        1e18 * get_coefficients(result, "u_t")["u_xx"], rel=1e-3
    )


def test_a_term_that_only_cancels_noise_is_left_out():
    t = np.linspace(0, 3, 120)
    x = np.linspace(0, 1, 80)
    u = sum(np.outer(np.cos(k * np.pi * t + k), np.sin(k * np.pi * x)) / k for k in (1, 2, 3))
    result = fk.discover({"t": t, "x": x, "u": u + np.random.default_rng(0).normal(0, 0.03, u.shape)}, "t", "x")
    assert get_coefficients(result, "u_tt") == pytest.approx({"u_xx": 1}, rel=0.02)
    assert result.simulation.error < 0.2


def test_every_format_gives_the_same_equation(tmp_path):
    import h5netcdf

    u = solve_burgers()
    t, x = np.meshgrid(TIMES, POSITIONS, indexing="ij")
    io.savemat(tmp_path / "a.mat", {"tt": TIMES[:, None], "x": POSITIONS, "usol": u.T + 0j})
    np.savez(tmp_path / "b.npz", t=t, x=x, u=u)
    np.savez(tmp_path / "c.npz", t=TIMES[::-1], x=POSITIONS, u=u[::-1])
    pd.DataFrame({"X": x.ravel(), "t": t.ravel(), "u": u.ravel()}).sample(frac=1).to_csv(
        tmp_path / "d.csv", index=False
    )
    with io.netcdf_file(tmp_path / "e.nc", "w") as classic_file, h5netcdf.File(tmp_path / "f.nc", "w") as hdf5_file:
        hdf5_file.dimensions = {"t": 50, "x": 64}
        for name, values, axes in (("t", TIMES, ("t",)), ("x", POSITIONS, ("x",)), ("u", u.T, ("x", "t"))):
            if name != "u":
                classic_file.createDimension(name, len(values))
            classic_file.createVariable(name, "d", axes)[:] = values
            hdf5_file.create_variable(name, axes, data=values)
    assert {str(fk.discover(file, "t", "x")) for file in tmp_path.iterdir()} == {"u_t = -1.0*u*u_x + 0.1*u_xx"}


def test_missing_values_and_uneven_times():
    rng = np.random.default_rng(0)
    u = solve_burgers(t := np.sort(rng.uniform(0, 4, 80)))
    u[rng.random(u.shape) < 0.05] = u[30:40, 20:30] = np.nan
    result = fk.discover({"t": t, "x": POSITIONS, "u": u}, "t", "x")
    assert get_coefficients(result, "u_t") == pytest.approx({"u*u_x": -1, "u_xx": 0.1}, rel=0.02)


def test_trajectories_with_gaps_and_dates():
    days = np.delete(np.arange(120), slice(50, 70))
    rows = []
    for run, initial_state in enumerate(([1, 1], [3, 0.5])):
        prey, predators = integrate_ode(
            lambda _, s: [0.2 * s[0] - 0.1 * s[0] * s[1], 0.1 * s[1] * (s[0] - 1.5)], initial_state, days
        )
        dates = [f"{date(2024, 1, 1) + timedelta(int(day)):%d.%m.%Y}" for day in days]
        rows += [{"run": run, "day": d, "prey (1000s)": a, "fox": b} for d, a, b in zip(dates, prey, predators)]
    result = fk.discover(rows[::-1], "day")
    assert get_coefficients(result, "prey_t") == pytest.approx({"prey": 0.2, "fox*prey": -0.1}, rel=1e-3)
    assert result.notes == ["t is in days. `time_unit` changes that."]


def test_second_order_with_added_and_pinned_terms():
    t = np.linspace(0, 30, 400)
    data = {
        "t": t,
        "a": integrate_ode(lambda t, s: [s[1], -2 * np.sin(s[0]) - 0.2 * s[1] + np.cos(2 * t)], [2.5, 0], t)[0],
    }
    expected = {"sin(a)": -2, "a_t": -0.2, "cos(2*t)": 1}
    assert get_coefficients(fk.discover(data, terms="cos(2*t)"), "a_tt") == pytest.approx(expected, rel=1e-3)
    pinned = fk.discover(data, pin=["a_tt = cos(2*t)", "a_tt: a^2"])
    assert get_coefficients(pinned, "a_tt") == pytest.approx(expected | {"a^2": 0}, abs=1e-3)


@pytest.mark.parametrize("shape", [(300,), (40, 50)])
def test_noise_has_no_equation(shape):
    data = dict(zip("tx", map(np.arange, shape))) | {"u": np.random.default_rng(0).normal(size=shape)}
    assert fk.discover(data, "t", ["x"] * (len(shape) - 1)).equations == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"t": POSITIONS, "x": POSITIONS, "u": solve_burgers(POSITIONS)}, "ambiguous.*layout.*t.*x"),
        ({"t": TIMES[1:], "x": POSITIONS, "u": solve_burgers()}, r"do not fit.*\(50, 64\)"),
        ({"t": np.append(TIMES[:-1], 0), "x": POSITIONS, "u": solve_burgers()}, "time is repeated"),
        ({"t": TIMES[:4], "x": POSITIONS, "u": solve_burgers()[:4]}, "too few points: 4 along t"),
        ({"t": TIMES, "x": POSITIONS, "u": 0 * solve_burgers() + 3}, "constant"),
        ([{"t": 0, "x": 1, "u": 1}, {"t": 0, "x": 1, "u": 2}], "row 2: a time is repeated.*row 1"),
        ([{"t": "01/02/2024", "x": 1, "u": 1}], "day or the month"),
    ],
)
def test_invalid_data_is_refused(data, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.discover(data, "t", "x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"term": "u"}, "Unknown option 'term' for discover. Did you mean 'terms'"),
        ({"order": 3}, "`order` must be at least 1 and at most 2, got 3"),
        ({"space": ["x", "y", "z"]}, "`space` takes up to 2 axes, got 3"),
        ({"stochastic": True, "order": 2}, "stochastic=True .* excludes order=2"),
        ({"pin": "v_t: u"}, "`pin`: 'v_t' is not the time derivative of a field. Did you mean 'u_t'"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.discover({"t": TIMES, "u": np.exp(-TIMES)}, **options)


def test_a_pickle_is_not_opened(tmp_path):
    np.savez(tmp_path / "a.npz", t=np.array([{}, {}]))
    with pytest.raises(fk.ForeknowError, match="Cannot read"):
        fk.discover(tmp_path / "a.npz")


def test_a_simulated_sde_is_recovered(tmp_path):
    times = np.linspace(0, 10, 101)
    known = SDE("x_t = -k*x + 0.5*noise", {"k": 1})
    with torch.no_grad():
        paths = known.simulate(torch.randn(600, 1), times, step=0.02)
    assert paths[:, -1].var().item() == pytest.approx(0.125, rel=0.2)
    result = fk.discover({"t": times, "x": paths[..., 0].numpy()}, stochastic=True)
    assert get_coefficients(result, "x_t") == pytest.approx({"x": -1}, rel=0.05)
    assert result.sde().g(0, paths[0, 0]).item() == pytest.approx(0.5, rel=0.03)
    result.plot(tmp_path / "plot.png")
    prior = fk.discover({"t": times, "x": paths[:20, :, 0].numpy()}, stochastic=True, pin="x_t = -x + 0.5*noise")
    assert prior.lines == ["x_t = -1.0*x + 0.5*noise"]
    assert (
        known.log_prob(paths, torch.tensor(times)).mean()
        > SDE("x_t = noise").log_prob(paths, torch.tensor(times)).mean()
    )
    assert known.penalty(1 - paths[0], inputs=paths[0]).tolist() == pytest.approx([2] * 101)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", t=TIMES, x=POSITIONS, usol=solve_burgers())
    with pytest.raises(SystemExit, match="0"):
        main(["discover", "a.npz", "--time", "t", "--space", "x", "--field", "usol", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["equations"] == {"u_t": "-1.0*u*u_x + 0.1*u_xx"}
    assert result["held_out_error"] < 0.01
    assert (tmp_path / "discovery.png").is_file()


def test_real_measurements(data):
    pelts = fk.discover(data / "lynx_hare/hudson-bay-lynx-hare.csv", "Year")
    assert get_coefficients(pelts, "Hare_t") == pytest.approx({"Hare": 0.55, "Hare*Lynx": -0.028}, rel=0.2)
    solitons = fk.discover(data / "pdefind_kdv/kdv.mat", "t", "x")
    assert get_coefficients(solitons, "u_t") == pytest.approx({"u*u_x": -6, "u_xxx": -1}, rel=1e-3)
