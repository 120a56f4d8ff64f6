"""The characteristic magnitude of each field, constant and equation, which makes training independent of units.

Magnitudes come from the conditions and measurements where possible, and otherwise from a dominant balance of terms.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import sympy as sp

from foreknow.physics.geometry.domain import Domain, Points, Site
from foreknow.physics.language.conditions import Statement
from foreknow.physics.language.differentiation import differentiate
from foreknow.physics.language.problem import Problem
from foreknow.physics.language.program import Operand, evaluate
from foreknow.physics.language.symbols import collect_jets, collect_names, isolate_jet, split_summands

_SAMPLE_COUNT = 128
_MAGNITUDES = np.logspace(-36, 36, 145)[:, None]

_FREQUENCY_SAMPLE_COUNT = 1024
_MAX_FREQUENCY_SCALE = 100


def _estimate_magnitude(values: Operand) -> Operand:
    """Return a magnitude along the last axis that is robust to poles and NaN, but nonzero for a narrow peak."""
    values = np.sort(np.where(np.isfinite(values), abs(values), 0), axis=-1)
    return np.maximum(values[..., int(0.75 * values.shape[-1])], 0.01 * values[..., -2])


def _find_crossing(sizes: np.ndarray, level: float) -> float | None:
    """Return the interpolated value of `_MAGNITUDES` at which `sizes` first crosses `level`."""
    with np.errstate(all="ignore"):
        log_ratios = np.log(sizes / level)
        indices = np.flatnonzero(
            (log_ratios[:-1] * log_ratios[1:] <= 0) & np.isfinite(log_ratios[:-1] / (log_ratios[:-1] - log_ratios[1:]))
        )
    indices = indices[np.isfinite(log_ratios[indices + 1])]
    if not len(indices):
        return None
    index = indices[0]
    return float(_MAGNITUDES[index, 0] * 10 ** (0.5 * log_ratios[index] / (log_ratios[index] - log_ratios[index + 1])))


@dataclass
class Scales:
    domain: Domain
    frequency_scale: dict[str, float]
    """For each axis, the approximate phase change of the solution over half of the domain, in radians."""
    offset: dict[str, Operand] = field(default_factory=dict)
    """The typical value of each field, input and unknown."""
    scale: dict[str, Operand] = field(default_factory=dict)

    def sample(self, expression: sp.Expr, site: Site = (), **scale_overrides: Operand) -> np.ndarray:
        """Evaluate `expression` with random values of characteristic magnitude for the fields and their derivatives."""
        rng = np.random.default_rng(0)
        scale = self.scale | scale_overrides
        values: dict[str, Operand] = self.offset | self.domain.sample(_SAMPLE_COUNT, rng, site)
        for jet in collect_jets(expression):
            rate = np.prod([2 * self.frequency_scale[axis] / self.domain.get_length(axis) for axis in jet.along])
            perturbation = scale.get(jet.field, 0.0) * rate * rng.uniform(-1, 1, _SAMPLE_COUNT)
            values[jet.name] = perturbation + (0.0 if jet.along else self.offset[jet.field])
        shape = np.broadcast_shapes((_SAMPLE_COUNT,), *map(np.shape, values.values()))
        return evaluate(expression, values, shape)

    def estimate_variation(self, expression: sp.Expr, site: Site = ()) -> float:
        """Return the typical change of `expression` when the fields vary by their scales."""
        with np.errstate(all="ignore"):
            perturbed = self.sample(expression, site)
            unperturbed = self.sample(expression, site, **dict.fromkeys(self.scale, 0.0))
            return float(_estimate_magnitude(perturbed - np.where(np.isfinite(unperturbed), unperturbed, 0))) or 1.0

    def _estimate_field_scale(self, name: str, statements: Sequence[Statement]) -> float | None:
        estimates = []
        for expression, _, site in (
            statement for statement in statements if name in collect_names(statement.expression)
        ):
            with np.errstate(all="ignore"):
                unperturbed = self.sample(expression, site, **{name: 0.0})
                perturbed = _estimate_magnitude(self.sample(expression, site, **{name: _MAGNITUDES}) - unperturbed)
                terms = sum(abs(self.sample(term, site, **{name: 0.0})) for term in sp.Add.make_args(expression))
            # Skip terms that cancel up to rounding. The level is halved so that a saturating term reaches it.
            if _estimate_magnitude(unperturbed) > 1e-9 * _estimate_magnitude(terms):
                estimates.append(_find_crossing(perturbed, _estimate_magnitude(unperturbed) / 2))
        return _compute_geometric_mean(estimates)

    def _estimate_constant_scale(self, name: str, statements: Sequence[Statement], unsized: set[str]) -> float | None:
        estimates = []
        for expression, _, site in (
            statement for statement in statements if name in collect_names(statement.expression)
        ):
            terms = split_summands(expression)
            dependent_part = sp.Add(*(term for term in terms if collect_names(term) & unsized == {name}))
            known_part = sp.Add(*(term for term in terms if not collect_names(term) & unsized))
            if name in collect_names(dependent_part):
                trial = Scales(self.domain, self.frequency_scale, self.offset | {name: _MAGNITUDES}, self.scale)
                sizes = _estimate_magnitude(trial.sample(dependent_part, site, **{name: 0.3 * _MAGNITUDES}))
                estimates.append(_find_crossing(sizes, _estimate_magnitude(self.sample(known_part, site))))
        return _compute_geometric_mean(estimates)


def _compute_geometric_mean(values: Sequence[float | None]) -> float | None:
    estimates = [value for value in values if value]
    return float(np.exp(np.mean(np.log(estimates)))) if estimates else None


def estimate_frequency_scales(
    problem: Problem, domain: Domain, min_frequency_scales: Mapping[str, float]
) -> dict[str, float]:
    """Estimate each axis's frequency scale from the known functions in the equations and conditions."""
    rng = np.random.default_rng(0)
    frequency_scale = {axis: min_frequency_scales.get(axis, 1.0) for axis in domain.bounds}
    for expression, _, site in (*problem.equations, *problem.conditions):
        known_function = sp.Add(
            *(term for term in split_summands(expression) if collect_names(term) <= set(domain.bounds))
        )
        points = domain.sample(_FREQUENCY_SAMPLE_COUNT, rng, site)
        for axis in collect_names(known_function) - set(dict(site)):
            value, gradient_values = (
                np.nan_to_num(evaluate(e, points, _FREQUENCY_SAMPLE_COUNT))
                for e in (known_function, differentiate(known_function, sp.Symbol(axis)))
            )
            if value.any():
                radians = abs(gradient_values).mean() / abs(value).mean() * domain.get_length(axis) / 2
                frequency_scale[axis] = max(min(float(radians), _MAX_FREQUENCY_SCALE), frequency_scale[axis])
    return frequency_scale


def estimate_scales(
    problem: Problem, domain: Domain, observed: Mapping[str, np.ndarray], frequency_scale: Mapping[str, float] = {}
) -> Scales:
    """Estimate the scales of `problem` on `domain`. `observed` holds known values of fields and inputs."""
    scales = Scales(domain, estimate_frequency_scales(problem, domain, frequency_scale))
    rng = np.random.default_rng(0)
    statements = (*problem.equations, *problem.conditions)
    values = {name: [observed[name]] if name in observed else [] for name in (*problem.fields, *problem.inputs)}
    for expression, _, site in problem.conditions:
        pair = isolate_jet(expression)
        if pair and not pair[0].along and pair[0].field in values and collect_names(pair[1]) <= set(domain.bounds):
            points: Points = domain.sample(4 * _SAMPLE_COUNT, rng, site)
            values[pair[0].field].append(evaluate(pair[1], points, 4 * _SAMPLE_COUNT))
    for name, parts in values.items():
        known = np.concatenate([np.zeros(0), *parts])
        known = known[np.isfinite(known)] if np.isfinite(known).any() else np.zeros(1)
        scales.offset[name] = float(known.mean())
        if np.ptp(known) > 1e-12 * abs(known).max():
            scales.scale[name] = float(np.ptp(known)) / 2
    for name, unknown in problem.unknowns.items():
        bounded = np.isfinite([unknown.min, unknown.max]).all()
        scales.offset[name] = unknown.guess or (unknown.min + unknown.max) / 2 if bounded else unknown.guess or 0.0
        if scales.offset[name]:
            scales.scale[name] = abs(scales.offset[name]) / (1 + bool(unknown.of))
    unscaled_names = [name for name in (*problem.unknowns, *problem.fields) if name not in scales.scale]
    while unscaled_names:
        pending = {name for name in unscaled_names if name in problem.unknowns or not scales.offset[name]}
        estimates = {
            name: scales._estimate_field_scale(name, statements)
            if name in problem.fields
            else scales._estimate_constant_scale(name, statements, pending)
            for name in unscaled_names
        }
        resolved_scales = {name: size for name, size in estimates.items() if size} or {
            unscaled_names[0]: abs(scales.offset[unscaled_names[0]]) or 1
        }
        for name, size in resolved_scales.items():
            scales.scale[name] = size
            unscaled_names.remove(name)
            if name in problem.unknowns:
                low, high = problem.unknowns[name][1:3]
                scales.offset[name] = size if low < size < high else high - size if high - size > low else low + size
                scales.offset[name] = scales.offset[name] if scales.offset[name] < high else low + 0.75 * (high - low)
    for name in (name for name in problem.fields if name not in observed):
        # A source term can make a field much larger than its boundary values.
        source_term_scale = scales._estimate_field_scale(name, problem.equations) if len(problem.fields) == 1 else None
        scales.scale[name] = max(scales.scale[name], source_term_scale or 0.0)
    return scales
