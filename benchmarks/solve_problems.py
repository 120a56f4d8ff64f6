"""`solve` with its defaults on hard forward problems, inverse problems, other units and large sizes.

Name the studies to run, or none for all.
"""

import resource
import sys
import time
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import torch
from common import EXAMPLES_DIRECTORY, format_confidence_interval, get_column, load_or_compute, print_table_row
from physics_data import compute_relative_error, find_dataset_file, load_reference
from scipy.optimize import newton

import foreknow as fk
from foreknow.numerics.second_order import SecondOrderOptimizer
from foreknow.physics import Conserved
from foreknow.physics.language.problem import read_problem
from foreknow.physics.pinn.compiled_problem import CompiledProblem, SolverOptions
from foreknow.physics.pinn.fit import SubdomainFit
from foreknow.physics.pinn.inverse import InverseSolver
from foreknow.physics.pinn.measurements import Measurements, read_points
from foreknow.physics.scales import estimate_scales


def load_example(name, **changes):
    return tomllib.loads((EXAMPLES_DIRECTORY / f"{name}.toml").read_text()) | changes


def sample_noisy_points(name, count, seed):
    """With noise of 1% of the field's standard deviation."""
    rng = np.random.default_rng(seed)
    truth = load_reference(name)
    chosen = rng.permutation(len(truth["u"]))[:count]
    points = {key: values[chosen] for key, values in truth.items()}
    return points | {"u": points["u"] + 0.01 * truth["u"].std() * rng.normal(size=count)}


def run_forward():
    def run(name):
        solution = fk.solve(load_example(name))
        if name != "cavity":
            return {
                "error": solution.evaluate(load_reference(name))["relative_l2"],
                "converged": solution.report["converged"],
            }
        table = np.loadtxt(find_dataset_file("ghia_cavity", "*.dat"))
        u = solution.at({"x": 0.5, "y": table[:, 0]})["u"]
        v = solution.at({"x": table[:, 6], "y": 0.5})["v"]
        return {"error": max(*abs(u - table[:, 1]), *abs(v - table[:, 7])), "converged": solution.report["converged"]}

    for name in ("allen_cahn", "kdv", "cavity"):
        print_table_row(name, *load_or_compute(f"forward-{name}", lambda: run(name)).values())


def run_constants():
    """No guesses are given, and no conditions unless the study's name says so."""
    truths = {"burgers": {"nu": 0.01 / np.pi}, "kdv": {"a": 1, "b": 0.0025}}
    for study in (*truths, "burgers-with-conditions"):
        name, _, suffix = study.partition("-")
        problem = load_example(name, constants=dict.fromkeys(truths[name], "?"))
        truth = truths[name]
        problem["conditions"] *= bool(suffix)
        for seed in range(3):
            estimates = load_or_compute(
                f"constants-{study}-{seed}",
                lambda: fk.solve(problem, sample_noisy_points(name, 2000, seed), seed=seed, seconds=40).report[
                    "constants"
                ],
            )
            for key, value in truth.items():
                print_table_row(
                    study,
                    seed,
                    key,
                    *(f"{v / value - 1:+.2%}" for v in (estimates[key]["value"], *estimates[key]["interval"])),
                )


def run_coverage(trials=400):
    problem = {"equations": "u_t = -k*u", "conditions": "u(0) = A", "domain": {"t": [0, 2]}}
    problem["constants"] = {"k": "?", "A": "?"}
    truth = {"k": 1.5, "A": 3.0}
    t = np.linspace(0, 2, 30)

    def run_trial(seed):
        u = 3 * np.exp(-1.5 * t) + np.random.default_rng(seed).normal(0, 0.1, len(t))
        estimates = fk.solve(problem, {"t": t, "u": u}, seed=seed).report["constants"]
        return [estimates[key]["interval"][0] <= value <= estimates[key]["interval"][1] for key, value in truth.items()]

    print_table_row(
        load_or_compute(
            "coverage", lambda: dict(zip(truth, np.mean([run_trial(seed) for seed in range(trials)], axis=0)))
        )
    )


def _fit_without_equation(problem, points, truth, seed):
    """The same network and optimizer on the data alone, stopped at the round that is best on the truth."""
    parsed = read_problem(problem, list(points))
    measured = Measurements(parsed, read_points(points, ["t", "x"], ["u"]))
    scales = estimate_scales(parsed, parsed.domain, measured.collect_observed_values())
    fit = SubdomainFit(CompiledProblem(parsed, [], SolverOptions()), scales, np.random.default_rng(seed))
    inverse = InverseSolver(fit, measured.sensors)
    errors = []
    for _ in range(30):
        inverse.train_stage(0.0, np.inf, 1, 1)
        errors.append(compute_relative_error(fit.evaluate_fields({axis: truth[axis] for axis in "tx"}), truth["u"]))
    return min(errors)


def run_sparse():
    """200 noisy points, and no conditions."""

    def run(seed):
        problem = load_example("burgers", conditions=[])
        points = sample_noisy_points("burgers", 200, seed)
        truth = load_reference("burgers")
        error = fk.solve(problem, points, seed=seed, seconds=20).evaluate(truth)["relative_l2"]
        return {"with": error, "without": _fit_without_equation(problem, points, truth, seed)}

    results = [load_or_compute(f"sparse-{seed}", lambda: run(seed)) for seed in range(5)]
    ratios = [result["with"] / result["without"] for result in results]
    print_table_row(
        "% error with, without, ratio",
        *(format_confidence_interval(get_column(results, k)) for k in ("with", "without")),
        format_confidence_interval(ratios, 1),
    )


def run_units():
    def run(length, duration):
        speed = length / duration
        truth = load_reference("burgers")
        problem = load_example("burgers", domain={"t": [0, duration], "x": [-length, length]})
        problem["constants"] = {"nu": 0.01 / np.pi * length * speed}
        problem["conditions"] = [f"u(t=0) = -{speed}*sin(pi*x/{length})", "u(boundary) = 0"]
        points = {"t": truth["t"] * duration, "x": truth["x"] * length, "u": truth["u"] * speed}
        return {"error": fk.solve(problem, seconds=12).evaluate(points)["relative_l2"]}

    for length, duration in ((1, 1), (1e6, 1), (1, 1e6)):
        print_table_row(
            length, duration, load_or_compute(f"units-{length}-{duration}", lambda: run(length, duration))["error"]
        )


def _measure_peak_memory(options):
    warnings.simplefilter("ignore")
    error = fk.solve(load_example("poisson"), seconds=12, **options).evaluate(load_reference("poisson"))["relative_l2"]
    return {"MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, "error": error}


def run_memory():
    for options in ({}, {"points": 10_000}, {"points": 100_000}, {"points": 1_000_000}, {"width": 96, "points": 1000}):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            name = "-".join(map(str, ["memory", *options.values()]))
            print_table_row(options, load_or_compute(name, lambda: pool.submit(_measure_peak_memory, options).result()))


def _compute_kepler_states(eccentricity, times, rotation=0.0):
    """The exact states `(times, 4)` on an ellipse whose period is 2π."""
    angle = newton(lambda a: a - eccentricity * np.sin(a) - times, times)
    width = np.sqrt(1 - eccentricity**2)
    rate = 1 / (1 - eccentricity * np.cos(angle))
    position = (np.cos(angle) - eccentricity + 1j * width * np.sin(angle)) * np.exp(1j * rotation)
    speed = (-np.sin(angle) + 1j * width * np.cos(angle)) * rate * np.exp(1j * rotation)
    return torch.from_numpy(np.stack([position.real, position.imag, speed.real, speed.imag], -1))


def _regress(network, inputs, targets):
    start = torch.nn.utils.parameters_to_vector(network.parameters()).numpy()

    def compute_outputs(weights, states):
        return torch.func.functional_call(network, weights, states)

    def compute_residuals(vector):
        torch.nn.utils.vector_to_parameters(torch.tensor(vector), network.parameters())
        return (network(inputs) - targets).numpy().ravel()

    def compute_jacobian(vector):
        compute_residuals(vector)
        jacobians = torch.vmap(torch.func.jacrev(compute_outputs), (None, 0))(dict(network.named_parameters()), inputs)
        return torch.cat([part.reshape(targets.numel(), -1) for part in jacobians.values()], 1).numpy()

    bounds = {"low": np.full_like(start, -np.inf), "high": np.full_like(start, np.inf)}
    problem = SimpleNamespace(
        compute_residuals=compute_residuals,
        compute_jacobian=compute_jacobian,
        ridge=1e-4,
        center=start,
        row_count=targets.numel(),
        **bounds,
    )
    compute_residuals(SecondOrderOptimizer().minimize(problem, start, 150, np.inf))


def _measure_orbit_errors(seed, step=2 * np.pi / 25):
    """A network learns one step from noisy states on nearby orbits, and is then run for 100 periods."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    count = 1000
    eccentricity = rng.normal(0.3, 0.02, count)
    times = rng.uniform(0, 2 * np.pi, count)
    rotation = rng.normal(0, 0.05, count)
    size = rng.normal(1, 0.02, count)
    state_scales = torch.from_numpy(np.stack([size, size, size**-0.5, size**-0.5], -1))
    before, after = (
        _compute_kepler_states(eccentricity, times + dt / size**1.5, rotation) * state_scales for dt in (0, step)
    )
    before, after = (states + 1e-4 * torch.randn_like(states) for states in (before, after))
    layers = [torch.nn.Linear(4, 18), torch.nn.Tanh(), torch.nn.Linear(18, 18), torch.nn.Tanh(), torch.nn.Linear(18, 4)]
    network = torch.nn.Sequential(*layers).double().requires_grad_(False)
    _regress(network, before, (after - before) / step)

    def advance(states):
        return states + step * network(states)

    conserved_quantities = ["(p^2 + q^2)/2 - 1/sqrt(x^2 + y^2)", "x*q - y*p"]
    truth = _compute_kepler_states(0.3, step * np.arange(2501))
    errors = {}
    for name, model in (("without", advance), ("with", Conserved(advance, conserved_quantities, "xypq"))):
        with torch.no_grad():
            states = [truth[0]]
            states += (model(states[-1]) for _ in truth[1:])
        errors[name] = compute_relative_error(torch.stack(states)[:, :2].numpy(), truth[:, :2].numpy())
    return errors


def run_orbit():
    results = [load_or_compute(f"orbit-{seed}", lambda: _measure_orbit_errors(seed)) for seed in range(5)]
    ratios = [result["with"] / result["without"] for result in results]
    print_table_row(
        "error with, without, ratio",
        *(format_confidence_interval(get_column(results, k), 1) for k in ("with", "without")),
        ratios,
    )


if __name__ == "__main__":
    for study in (run_forward, run_constants, run_coverage, run_sparse, run_units, run_memory, run_orbit):
        if not sys.argv[1:] or study.__name__.removeprefix("run_") in sys.argv[1:]:
            start = time.monotonic()
            study()
            print_table_row(study.__name__.removeprefix("run_"), f"{time.monotonic() - start:.0f} s")
