"""`discover` with its defaults: noisy PDEs, ODEs, real measurements, stochastic paths, and a large grid.

Noise of 20% has a standard deviation of 0.2 times the field's root mean square. Name the studies to run, or none.
"""

import resource
import sys
import time

import numpy as np
import torch
from common import EXAMPLES_DIRECTORY, load_or_compute, print_table_row
from physics_data import find_dataset_file, load_tracked_motion
from scipy.integrate import solve_ivp

import foreknow as fk
from foreknow.io.grids import read_grids

NOISE_SEEDS = range(100, 110)
PDES = {
    "burgers": {"u*u_x": -1, "u_xx": 0.1},
    "kdv": {"u*u_x": -6, "u_xxx": -1},
    "ks": {"u*u_x": -1, "u_xx": -1, "u_xxxx": -1},
}


def load_pdefind(name):
    (grid,) = read_grids(find_dataset_file(f"pdefind_{name}"), ["t", "x"]).grids
    return {"t": grid.axes[0], "x": grid.axes[1], "u": grid.values[0]}


def add_noise(data, level, seed):
    rng = np.random.default_rng(seed)
    axes = ("t", "x", "y") if "u" in data else ("t",)
    return {
        name: values if name in axes else values + level * np.sqrt(np.mean(values**2)) * rng.normal(size=values.shape)
        for name, values in data.items()
    }


def compute_coefficient_error(estimated, truth):
    """The largest relative error, or None unless the terms are exactly the true ones."""
    if {left: set(terms) for left, terms in estimated.items()} != {left: set(terms) for left, terms in truth.items()}:
        return None
    return max(abs(estimated[left][term] / value - 1) for left in truth for term, value in truth[left].items())


def discover_coefficients(data, space):
    estimated = fk.discover(data, "t", space, layout=["t", *space] if len(space) == 2 else ()).terms
    return {left: {t["term"]: t["coefficient"] for t in terms if t["coefficient"]} for left, terms in estimated.items()}


def run_study(name, data, truth, method, levels=(0, 0.2, 0.5), noise_seeds=NOISE_SEEDS):
    def run(level):
        start = time.perf_counter()
        seeds = noise_seeds if level else noise_seeds[:1]
        errors = [compute_coefficient_error(method(add_noise(data, level, seed)), truth) for seed in seeds]
        return {"errors": errors, "each": (time.perf_counter() - start) / len(seeds)}

    for level in levels:
        result = load_or_compute(f"discover-{name}-{level}", lambda: run(level))
        recovered_errors = [error for error in result["errors"] if error is not None]
        error_summary = (
            f"median {np.median(recovered_errors):.3%}, worst {max(recovered_errors):.3%}" if recovered_errors else "-"
        )
        print_table_row(
            name, level, f"{len(recovered_errors)} of {len(result['errors'])}", error_summary, f"{result['each']:.2f} s"
        )


def run_pdes():
    discover_coefficients(load_pdefind("burgers"), ["x"])
    for name, truth in PDES.items():
        run_study(name, load_pdefind(name), {"u_t": truth}, lambda data: discover_coefficients(data, ["x"]))


def simulate_lorenz(count=5000):
    def compute_rates(_, s):
        return [10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]]

    t = 0.004 * np.arange(count)
    return {"t": t} | dict(
        zip("xyz", solve_ivp(compute_rates, t[[0, -1]], [-8, 7, 27], "DOP853", t, rtol=1e-10, atol=1e-10).y)
    )


def run_lorenz():
    truth = {"x_t": {"x": -10, "y": 10}, "y_t": {"x": 28, "y": -1, "x*z": -1}, "z_t": {"z": -8 / 3, "x*y": 1}}
    run_study("lorenz", simulate_lorenz(), truth, lambda data: discover_coefficients(data, []), (0, 0.05, 0.1, 0.2))


def simulate_reaction_diffusion(nodes=64, times=101):
    """A λ-ω reaction-diffusion system from a smooth random start, by a spectral method."""
    x = np.linspace(-10, 10, nodes, endpoint=False)
    t = np.linspace(0, 10, times)
    squares = np.add.outer(*[(2 * np.pi * np.fft.fftfreq(nodes, 20 / nodes)) ** 2] * 2)
    start = np.fft.ifft2(np.random.default_rng(0).normal(size=(nodes, nodes, 2)) @ [1, 1j] * np.exp(-squares))

    def compute_rates(_, flat):
        w = flat.reshape(nodes, nodes)
        return (0.1 * np.fft.ifft2(-squares * np.fft.fft2(w)) + w - (1 + 1j) * abs(w) ** 2 * w).ravel()

    w = solve_ivp(compute_rates, (0, 10), (start / start.std()).ravel(), t_eval=t, rtol=1e-7, atol=1e-8).y.T.reshape(
        -1, nodes, nodes
    )
    return {"t": t, "x": x, "y": x + 10, "u": w.real, "v": w.imag}


def run_reaction_diffusion():
    truth = {
        "u_t": {"u_xx": 0.1, "u_yy": 0.1, "u": 1, "u^3": -1, "u*v^2": -1, "u^2*v": 1, "v^3": 1},
        "v_t": {"v_xx": 0.1, "v_yy": 0.1, "v": 1, "u^3": -1, "u*v^2": -1, "u^2*v": -1, "v^3": -1},
    }
    run_study(
        "reaction-diffusion",
        simulate_reaction_diffusion(),
        truth,
        lambda data: discover_coefficients(data, ["x", "y"]),
        (0, 0.1, 0.2),
        NOISE_SEEDS[:3],
    )


def run_real():
    measurements = load_tracked_motion("real_pend_h_1", ["angle", "speed"])
    for fields in (["angle", "speed"], ["angle"]):
        print_table_row("pendulum", *fk.discover(measurements, "t", fields=fields).lines)
    pelts = find_dataset_file("lynx_hare", "*.csv")
    print_table_row("pelts", *fk.discover(pelts, "Year").lines)
    print_table_row("pelts, by solve", fk.solve(EXAMPLES_DIRECTORY / "predator_prey.toml", pelts).report["constants"])
    rng = np.random.default_rng(100)
    t = np.arange(300.0)
    cases = {
        "white series": lambda: ({"t": t, "a": rng.normal(size=300), "b": rng.normal(size=300)}, []),
        "white series of 21": lambda: ({"t": t[:21], "a": rng.normal(size=21), "b": rng.normal(size=21)}, []),
        "random walks": lambda: ({"t": t, "a": rng.normal(size=300).cumsum(), "b": rng.normal(size=300).cumsum()}, []),
        "white field": lambda: ({"t": t[:100], "x": t[:128], "u": rng.normal(size=(100, 128))}, ["x"]),
    }
    for name, generate_data in cases.items():
        print_table_row(
            name, f"an equation in {sum(bool(discover_coefficients(*generate_data())) for _ in range(20))} of 20"
        )


def run_stochastic():
    """100 paths of 2,000 samples 0.05 apart, each made of 20 finer steps."""
    for name, drift, diffusion in (("Ornstein-Uhlenbeck", lambda x: -x, 0.5), ("double well", lambda x: x - x**3, 0.7)):
        errors = []
        for seed in NOISE_SEEDS[:5]:
            rng = np.random.default_rng(seed)
            x = np.zeros(100)
            paths = []
            for _ in range(2000):
                for increment in rng.normal(0, diffusion * 0.0025**0.5, (20, 100)):
                    x = x + 0.0025 * drift(x) + increment
                paths.append(x)
            result = fk.discover({"t": 0.05 * np.arange(2000), "x": np.array(paths)}, stochastic=True)
            sde = result.sde()
            states = np.ravel(paths)[::51]
            inputs = torch.from_numpy(states[:, None])
            pairs = ((sde.f(0, inputs), drift(states)), (sde.g(0, inputs), diffusion + 0 * states))
            errors.append(
                [np.linalg.norm(estimate.numpy().ravel() - truth) / np.linalg.norm(truth) for estimate, truth in pairs]
            )
        print_table_row(name, *result.lines, "worst drift and diffusion", *np.max(errors, axis=0).tolist())


def run_large():
    """Burgers' equation on 2,500 by 4,000 points, from its closed form. Run it alone, for the memory."""
    t = np.linspace(0, 4, 2500)[:, None]
    x = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    modes = [(1, 0.6), (2, 0.35)]
    u = sum(0.2 * k * a * np.exp(-0.1 * k * k * t) * np.sin(k * x) for k, a in modes)
    u /= 1 + sum(a * np.exp(-0.1 * k * k * t) * np.cos(k * x) for k, a in modes)
    data = add_noise({"t": t[:, 0], "x": x, "u": u}, 0.1, 0)
    start = time.perf_counter()
    lines = fk.discover(data, "t", "x").lines
    print_table_row(
        *lines,
        f"{time.perf_counter() - start:.1f} s",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB",
    )


if __name__ == "__main__":
    for run in (run_large, run_pdes, run_lorenz, run_reaction_diffusion, run_real, run_stochastic):
        if not sys.argv[1:] or run.__name__.removeprefix("run_") in sys.argv[1:]:
            run()
