"""Relative L2 error in equal time, beside DeepXDE. Run with DDE_BACKEND=pytorch.

DeepXDE's settings are tried on the first seed, and its best is repeated on the others.
"""

import contextlib
import io
import statistics
import time

import numpy as np
import torch
from common import EXAMPLES_DIRECTORY, load_or_compute, print_table_row
from physics_data import compute_relative_error, load_reference

import foreknow as fk

SECONDS = {"burgers": 60, "poisson": 20}
SEEDS = 3
SETTINGS = {
    "burgers": {
        "its example": {"real": "float32", "adam": 0.5},
        "hard conditions, float64": {"hard": True},
        "hard conditions, resampling, float32": {"hard": True, "adaptive": True, "real": "float32"},
        "hard conditions, resampling, float64": {"hard": True, "adaptive": True},
    },
    "poisson": {
        "soft conditions, float32": {"real": "float32", "points": 1200},
        "hard conditions, float64": {"hard": True, "points": 1200, "adam": 0.05},
        "hard conditions, float64, 400 points": {"hard": True, "points": 400, "adam": 0.05},
        "hard conditions, float64, 400 points, sine": {"hard": True, "points": 400, "adam": 0.05, "unit": "sin"},
    },
}


def _build_burgers(dde, hard, points):
    def compute_residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=j) for j in (0, 1))
        return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on_boundary: is_on_boundary),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, is_on_boundary: is_on_boundary),
    ]
    edges = {} if hard else {"num_boundary": 80, "num_initial": 160}
    data = dde.data.TimePDE(domain, compute_residual, [] if hard else conditions, num_domain=points, **edges)
    return data, lambda x, u: -torch.sin(np.pi * x[:, :1]) + x[:, 1:] * (1 - x[:, :1] ** 2) * u


def _build_poisson(dde, hard, points):
    def compute_residual(x, u):
        source = 2 * np.pi**2 * torch.sin(np.pi * x).prod(1, keepdim=True)
        return dde.grad.hessian(u, x, i=0, j=0) + dde.grad.hessian(u, x, i=1, j=1) + source

    domain = dde.geometry.Rectangle([-1, -1], [1, 1])
    conditions = [] if hard else [dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on_boundary: is_on_boundary)]
    data = dde.data.PDE(domain, compute_residual, conditions, num_domain=points, num_boundary=0 if hard else 160)
    return data, lambda x, u: (1 - x**2).prod(1, keepdim=True) * u


def run_deepxde(name, seed, real="float64", adam=0.15, hard=False, adaptive=False, points=2540, unit="tanh"):
    """Adam for a fraction of the time, then L-BFGS; with `adaptive`, on points drawn by their residual."""
    import deepxde as dde

    dde.config.set_default_float(real)
    dde.config.set_random_seed(seed)
    dde.optimizers.set_LBFGS_options(maxiter=10**6, ftol=0, gtol=0)
    dde.optimizers.config.LBFGS_options |= {"iter_per_step": 50, "fun_per_step": 65}
    data, transform = {"burgers": _build_burgers, "poisson": _build_poisson}[name](dde, hard, points)
    network = dde.nn.FNN([2, 20, 20, 20, 1], unit, "Glorot normal")
    if hard:
        network.apply_output_transform(transform)
    model = dde.Model(data, network)
    start = time.monotonic()

    def train_until(time_fraction):
        remaining_seconds = time_fraction * SECONDS[name] - (time.monotonic() - start)
        model.train(iterations=10**7, display_every=10**7, callbacks=[dde.callbacks.Timer(remaining_seconds / 60)])

    model.compile("adam", lr=1e-3)
    train_until(adam)
    for time_fraction in np.linspace(adam, 1, 6)[1:] if adaptive else [1]:
        if adaptive:
            pool = data.geom.random_points(20_000)
            residuals = abs(model.predict(pool, operator=data.pde)).ravel().astype(float)
            weights = residuals / residuals.mean() + 1
            data.replace_with_anchors(pool[np.random.choice(len(pool), points, False, weights / weights.sum())])
        model.compile("L-BFGS")
        train_until(time_fraction)
    truth = load_reference(name)
    inputs = np.column_stack([truth["x"], truth["t" if name == "burgers" else "y"]])
    error = compute_relative_error(model.predict(inputs), truth["u"])
    torch.set_default_dtype(torch.float32)
    return {"error": error}


def load_deepxde_error(name, label, seed):
    with contextlib.redirect_stdout(io.StringIO()):
        key = f"deepxde-{name}-{list(SETTINGS[name]).index(label)}-{seed}"
        return load_or_compute(key, lambda: run_deepxde(name, seed, **SETTINGS[name][label]))["error"]


def run_foreknow(name, seed):
    solution = fk.solve(EXAMPLES_DIRECTORY / f"{name}.toml", seconds=SECONDS[name], seed=seed)
    return {"error": solution.evaluate(load_reference(name))["relative_l2"]}


if __name__ == "__main__":
    deepxde_errors = {}
    for name in SECONDS:
        errors_by_setting = {label: load_deepxde_error(name, label, 0) for label in SETTINGS[name]}
        for label, error in errors_by_setting.items():
            print_table_row(name, f"DeepXDE, {label}", error)
        deepxde_errors[name] = [
            load_deepxde_error(name, min(errors_by_setting, key=errors_by_setting.get), seed) for seed in range(SEEDS)
        ]
    for name in SECONDS:
        foreknow_errors = [
            load_or_compute(f"solve-{name}-{seed}", lambda: run_foreknow(name, seed))["error"] for seed in range(SEEDS)
        ]
        print_table_row(
            name,
            "DeepXDE",
            *deepxde_errors[name],
            "foreknow",
            *foreknow_errors,
            statistics.median(deepxde_errors[name]) / statistics.median(foreknow_errors),
        )
