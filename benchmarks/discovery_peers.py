"""`discover` beside PySINDy's weak form, on the same noise draws.

PySINDy gets 30 terms u^p · ∂^k u, and for each data set and noise level the best of its settings, selected with the
true equation. For the timing, foreknow is given those terms on top of its own.
"""

import warnings
from functools import partial
from itertools import chain, product

import numpy as np
import pysindy as ps
from common import load_or_compute, measure_median_times, print_table_row
from discovery import NOISE_SEEDS, PDES, add_noise, compute_coefficient_error, load_pdefind

import foreknow as fk

WINDOWS = (0.05, 0.15)
DOMAINS = 200
PYSINDY_TERMS = [f"u^{power}*u_{'x' * order}" for power, order in product(range(1, 6), range(1, 5))]


def build_optimizers():
    optimizers = {
        f"SSR, kappa {kappa}": ps.SSR(alpha=1e-12, kappa=kappa, normalize_columns=True) for kappa in (1e-3, 1e-1)
    }
    optimizers["SSR"] = ps.SSR(normalize_columns=True)
    optimizers["SSR by residual"] = ps.SSR(criteria="model_residual", normalize_columns=True, kappa=5e-3)
    return optimizers | {
        f"STLSQ, {threshold}": ps.STLSQ(threshold, alpha=1e-12) for threshold in (0.02, 0.05, 0.2, 0.5)
    }


def compute_weak_integrals(data, window):
    np.random.seed(0)
    grid = np.stack(np.meshgrid(data["x"], data["t"], indexing="ij"), -1)
    library = ps.WeakPDELibrary(
        function_library=ps.PolynomialLibrary(5, include_bias=False),
        derivative_order=4,
        spatiotemporal_grid=grid,
        include_bias=True,
        K=DOMAINS,
        H_xt=[window * np.ptp(data[axis]) for axis in "xt"],
        p=6,
    )
    field = ps.AxesArray(data["u"].T[..., None], {"ax_spatial": 0, "ax_time": 1, "ax_coord": 2})
    columns = np.asarray(library.fit_transform(field))
    target = np.asarray(library.convert_u_dot_integral(field))
    names = [name.replace("1", "x").replace("uu_", "u*u_") for name in library.get_feature_names(["u"])]
    return columns, target, names


def run_pysindy(data, window):
    """The terms under each optimizer."""
    columns, target, names = compute_weak_integrals(data, window)
    terms_by_setting = {}
    for label, optimizer in build_optimizers().items():
        weights = optimizer.fit(columns, target).coef_[0]
        terms_by_setting[label] = {"u_t": {name: float(value) for name, value in zip(names, weights) if value}}
    # Backward elimination that is told how many terms there are: no setting of SSR can do better.
    active = list(range(len(names)))
    while len(active) > 1:
        fits = {removed: np.linalg.lstsq(columns[:, [k for k in active if k != removed]], target) for removed in active}
        remaining = {removed: [k for k in active if k != removed] for removed in active}
        weakest = min(
            active, key=lambda removed: np.linalg.norm(columns[:, remaining[removed]] @ fits[removed][0] - target)
        )
        active = remaining[weakest]
        terms_by_setting[f"{len(active)} terms"] = {
            "u_t": dict(zip((names[k] for k in active), fits[weakest][0].ravel().tolist()))
        }
    return terms_by_setting


def run_study(name, level):
    errors = {}
    for seed, window in product(NOISE_SEEDS if level else NOISE_SEEDS[:1], WINDOWS):
        for label, terms in run_pysindy(add_noise(load_pdefind(name), level, seed), window).items():
            errors.setdefault(f"{label}, window {window}", []).append(
                compute_coefficient_error(terms, {"u_t": PDES[name]})
            )
    recovered_errors = {
        label: [error for error in setting_errors if error is not None] for label, setting_errors in errors.items()
    }
    best = max(
        recovered_errors, key=lambda label: (len(recovered_errors[label]), -np.median(recovered_errors[label] or [9]))
    )
    return {
        "best": best,
        "right": len(recovered_errors[best]),
        "median": float(np.median(recovered_errors[best] or [np.nan])),
    }


def measure_times(name):
    """PySINDy's time is that of its library alone, without any optimizer."""
    data = add_noise(load_pdefind(name), 0.2, NOISE_SEEDS[0])
    functions = {f"PySINDy, window {window}": partial(compute_weak_integrals, data, window) for window in WINDOWS}
    functions["foreknow"] = partial(fk.discover, data, "t", "x")
    functions["foreknow, with PySINDy's terms too"] = partial(fk.discover, data, "t", "x", terms=PYSINDY_TERMS)
    return measure_median_times(functions, total_seconds=0.03, round_count=3, warmup_count=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, level in product(PDES, (0, 0.2, 0.5)):
        result = load_or_compute(f"pysindy-{name}-{level}", lambda: run_study(name, level))
        print_table_row(name, level, result["best"], result["right"], result["median"])
    for name in PDES:
        print_table_row(name, *chain(*measure_times(name).items()))
