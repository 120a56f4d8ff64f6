"""SDEs: a drift and a diffusion for each field, written as one equation."""

from collections.abc import Sequence

import numpy as np
import sympy as sp

from foreknow.errors import DataError
from foreknow.io.grids import Grid
from foreknow.physics.discovery.library import build_default_terms, format_expression, format_sum
from foreknow.physics.discovery.stochastic import Increments, fit_stochastic
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.program import evaluate
from foreknow.physics.language.symbols import NOISE, collect_jets
from foreknow.tasks.equation_discovery.priors import EquationPriors
from foreknow.tasks.equation_discovery.result import Discovery, describe_terms

_MIN_STEPS = 100
_MIN_AUTOCORRELATION = 0.3

type WeightedTerms = Sequence[tuple[float, sp.Expr]]


def _split_drift_and_diffusion(expression: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    return expression.xreplace({NOISE: sp.S.Zero}), differentiate(expression, NOISE)


def _list_weighted_terms(expression: sp.Expr) -> WeightedTerms:
    factored = (summand.as_coeff_Mul() for summand in sp.Add.make_args(sp.expand(expression)) if summand)
    return [(float(coefficient), term) for coefficient, term in factored]


def _format_weighted_terms(terms: WeightedTerms) -> str:
    return format_sum([coefficient for coefficient, _ in terms], [term for _, term in terms])


def _format_diffusion(variance_terms: WeightedTerms) -> str:
    """Format the square root of the variance rate, without `sqrt` if it is one positive term that is a square."""
    if len(variance_terms) == 1:
        coefficient, term = variance_terms[0]
        if coefficient > 0 and not (root := sp.powdenest(sp.sqrt(term), force=True)).is_Pow:
            return format_sum([coefficient**0.5], [root])
    return f"sqrt(max({_format_weighted_terms(variance_terms)}, 0))"


def find_stochastic_equations(grids: list[Grid], fields: list[str], priors: EquationPriors, result: Discovery) -> None:
    """Add to `result` an equation `drift + diffusion*noise` for each field that is autocorrelated."""
    increments = Increments.from_grids(grids, fields)
    if (step_count := len(increments.starts["t"])) < _MIN_STEPS:
        raise DataError(f"There are too few points: {step_count} steps, where an SDE needs {_MIN_STEPS}.")
    terms = priors.extend_library(build_default_terms(fields, (), (), 1, step_count))
    known_expressions = [sp.Add(*_split_drift_and_diffusion(part)) for part in priors.known_parts.values()]
    for expression in (*(term.expression for term in terms), *known_expressions):
        has_derivative = any(jet.along for jet in collect_jets(expression))
        if (
            has_derivative
            or not np.isfinite(evaluate(expression, increments.starts | {"noise": 0.0}, step_count)).all()
        ):
            raise DataError(
                f"The term {format_expression(expression)} is a derivative, or is undefined at some of the data."
            )
    for name in fields:
        if np.corrcoef(increments.starts[name], increments.ends[name])[0, 1] < _MIN_AUTOCORRELATION:
            result.notes.append(f"Consecutive samples of {name} are uncorrelated: it is noise, or sampled too rarely.")
            continue
        drift, diffusion = _split_drift_and_diffusion(priors.known_parts.get(name, sp.S.Zero))
        pinned_indices = priors.find_pinned_indices(name, terms)
        drift_fit, variance_fit = fit_stochastic(increments, name, terms, pinned_indices, drift, diffusion)
        known_drift = _list_weighted_terms(drift)
        known_variance = _list_weighted_terms(diffusion**2)
        drift_text = _format_weighted_terms([*known_drift, *zip(drift_fit.coefficients, drift_fit.terms)])
        diffusion_text = _format_diffusion([*known_variance, *zip(variance_fit.coefficients, variance_fit.terms)])
        result.equations[f"{name}_t"] = f"{drift_text} + {diffusion_text}*noise".removeprefix("0 + ")
        result.terms[f"{name}_t"] = describe_terms(drift_fit, known_drift)
        result.terms[f"{name}_t noise^2"] = describe_terms(variance_fit, known_variance)
    result.candidates = len(terms)
    if len(result.equations) == len(fields):
        result.increments = increments
