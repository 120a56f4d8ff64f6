"""Relational dependency networks (Neville and Jensen 2007): a conditional for each attribute, and Gibbs sampling."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from foreknow.errors import DataError
from foreknow.inference.approximate import gibbs
from foreknow.inference.approximate.conditionals import Conditionals, compute_aggregate, sample_conditionals
from foreknow.logic.relational.database import RelationalDatabase, Tables
from foreknow.logic.relational.schema import Schema, get_table_name
from foreknow.logic.relational.teacher import Axes, PredicateTensors, to_atom_probabilities, validate_tensors
from foreknow.logic.rules.syntax import RuleSource
from foreknow.logic.weight_learning import maximize_objective

_MAX_SAMPLING_STEPS = 1e8
_MAX_SWEEPS = 100_000
_IMPUTATION_COUNT = 4
_GROUP_FIELD_COUNT = 6
"""The number of columns of `Conditionals.groups`."""


class DependencyMarginals(NamedTuple):
    """The result of Gibbs sampling. `marginals` holds `(rows, values)` for each attribute."""

    marginals: dict[str, Tensor]
    axes: dict[str, Axes]
    converged: bool
    approximate: bool = True

    @property
    def mode(self) -> dict[str, Tensor]:
        """Each cell's most probable value. The conditionals define no joint distribution to maximize."""
        return {name: marginal.argmax(1) for name, marginal in self.marginals.items()}

    def probabilities(self) -> dict[str, float]:
        return to_atom_probabilities(self.axes, self.marginals)


def _build_features(database: RelationalDatabase, name: str, codes: Mapping[str, np.ndarray]) -> Tensor:
    """Return an intercept, and for each parent the frequencies of its known values or their one-hot aggregate."""
    parts = [np.ones((len(codes[name]), 1))]
    for parent in database.schema.parents[name]:
        rows, ends = database.follow_path(name, parent)
        aggregate_index, numbers = database.get_aggregate(parent)
        counts = np.zeros((len(codes[name]), len(numbers)))
        values = codes[parent.attribute][ends]
        np.add.at(counts, (rows[values >= 0], values[values >= 0]), 1)
        if aggregate_index:
            parts.append(
                np.eye(database.count_values(parent))[
                    [compute_aggregate(aggregate_index, row_counts, numbers) for row_counts in counts]
                ]
            )
        else:
            parts.append(counts / counts.sum(1, keepdims=True).clip(1))
    return torch.from_numpy(np.concatenate(parts, axis=1))


class DependencyNetwork:
    """A relational dependency network, in which each attribute is a logistic regression on its parents.

    Args:
        text: A schema, or the `Path` of a file that holds one. It may have cycles, and a parent that reaches many
            rows needs no aggregate.

    Example:
        >>> import foreknow as fk
        >>> network = fk.DependencyNetwork("day.wet <- rain\\nday.rain <- wet")
        >>> days = [{"rain": value, "wet": value} for value in ["no", "yes"] * 10]
        >>> q = network.fit({"day": days})({"day": [{"rain": "?", "wet": "yes"}]})
        >>> q.probabilities()["day.rain(1,yes)"] > 0.8
        True
    """

    def __init__(self, text: str | os.PathLike[str] | RuleSource) -> None:
        self.schema = Schema(RuleSource.from_text(text, "schema"))
        self.values = dict(self.schema.values)
        self.weights: dict[str, Tensor] = {}

    def _read_inputs(
        self, tables: Tables, logits: PredicateTensors, fitted: bool = True
    ) -> tuple[RelationalDatabase, dict[str, Axes], dict[str, Tensor]]:
        if fitted and not self.weights:
            raise DataError("The network has no conditionals yet. Call fit first.")
        database = RelationalDatabase(self.schema, tables, self.values if fitted else self.schema.values)
        axes = {
            name: Axes(~values, [database.keys[get_table_name(name)]], database.values[name])
            for name, values in database.codes.items()
        }
        provided_logits = validate_tensors(axes, logits, "logits")
        if any(values.isnan().any() for values in provided_logits.values()):
            raise DataError("The logits hold NaN.")
        return (
            database,
            axes,
            {name: provided_logits.get(name, torch.zeros(values.shape)).double() for name, values in axes.items()},
        )

    def _build_sampler(
        self, database: RelationalDatabase, logits: Mapping[str, Tensor]
    ) -> tuple[Conditionals, np.ndarray]:
        """The conditionals over all cells, attribute after attribute, and each cell's value or -1."""
        counts = [len(codes) for codes in database.codes.values()]
        first = dict(zip(database.codes, np.cumsum([0, *counts])))
        groups = []
        base_logits = []
        weight = 0
        members = [np.zeros(0, dtype=np.int64)]
        numbers = [np.zeros(0)]
        for name, parents in self.schema.parents.items():
            size = len(database.values[name])
            columns = np.zeros((len(database.codes[name]), len(parents), _GROUP_FIELD_COUNT), dtype=np.int64)
            base_logits.append((logits[name] + self.weights[name][0]).numpy(force=True).ravel())
            weight += size
            for index, parent in enumerate(parents):
                rows, ends = database.follow_path(name, parent)
                aggregate_index, values = database.get_aggregate(parent)
                bounds = sum(map(len, members)) + np.searchsorted(rows, np.arange(len(columns) + 1))
                columns[:, index, 0] = bounds[:-1]
                columns[:, index, 1] = bounds[1:]
                columns[:, index, 2:] = aggregate_index, sum(map(len, numbers)), len(values), weight
                members.append(first[parent.attribute] + ends)
                numbers.append(values)
                weight += size * (database.count_values(parent) if aggregate_index else len(values))
            groups.append(columns.reshape(-1, _GROUP_FIELD_COUNT))
        first_value, first_group = (
            np.r_[0, np.repeat([len(by_attribute[name]) for name in database.codes], counts).cumsum()]
            for by_attribute in (database.values, self.schema.parents)
        )
        weights = [self.weights[name].numpy(force=True).ravel() for name in database.codes]
        array_parts: list[list[np.ndarray]] = [groups, members, numbers, weights]
        model = Conditionals(
            first_value, np.concatenate(base_logits), first_group, *(np.concatenate(part) for part in array_parts)
        )
        return model, np.concatenate(list(database.codes.values()))

    def __call__(self, tables: Tables, logits: PredicateTensors = None) -> DependencyMarginals:
        """Return the marginals of the blank cells, by Gibbs sampling.

        Args:
            tables: For each table's name, a path, a DataFrame or a list of dicts.
            logits: For some attributes, `(rows, values)`, which are added to the logits of their conditionals.
        """
        database, axes, logits = self._read_inputs(tables, logits)
        model, known = self._build_sampler(database, logits)
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        free = np.flatnonzero(known < 0)
        sizes = np.diff(model.first_value)
        states = [np.where(known < 0, rng.integers(sizes), known) for _ in range(gibbs.CHAIN_COUNT)]
        flat, converged = gibbs.average_chains(
            lambda sweeps: np.array(
                [sample_conditionals(model, free, state, sweeps, rng.integers(2**31)) for state in states]
            ),
            min(_MAX_SAMPLING_STEPS / gibbs.CHAIN_COUNT / (1 + len(free) + len(model.members)), _MAX_SWEEPS),
        )
        flat[(model.first_value[:-1] + known)[known >= 0]] = 1
        parts = torch.from_numpy(flat).split([values.numel() for values in logits.values()])
        return DependencyMarginals(
            {name: part.view(axes[name].shape) for name, part in zip(axes, parts)}, axes, converged
        )

    def log_pseudo_likelihood(self, tables: Tables, logits: PredicateTensors = None) -> Tensor:
        """Σ log P(cell | its known parents) over the known cells, with gradients for the logits and `weights`."""
        database, _, logits = self._read_inputs(tables, logits)
        scores = {
            name: logits[name] + _build_features(database, name, database.codes) @ self.weights[name]
            for name in database.codes
        }
        return -torch.stack(
            [
                cross_entropy(scores[name], torch.from_numpy(y), ignore_index=-1, reduction="sum")
                for name, y in database.codes.items()
            ]
        ).sum()

    def fit(
        self, tables: Tables, logits: PredicateTensors = None, deviation: float = 2.0, rounds: int = 3
    ) -> "DependencyNetwork":
        """Fit the conditionals to the known cells, and return the network.

        Args:
            tables: As in `__call__`.
            logits: As in `__call__`. Those of known cells must come from a network that was not trained on them.
            deviation: The standard deviation of the Gaussian prior on each weight.
            rounds: How many times to impute the blank cells and refit.
        """
        database, _, logits = self._read_inputs(tables, logits, fitted=False)
        self.values = database.values
        worlds = [database.codes]
        has_blanks = any((codes < 0).any() for codes in database.codes.values())
        for round_index in range(1 + rounds if has_blanks else 1):
            if round_index:
                model, known = self._build_sampler(database, logits)
                state = known.clip(0)
                cuts = np.cumsum([len(codes) for codes in database.codes.values()])
                worlds = []
                for seed in range(_IMPUTATION_COUNT):
                    sample_conditionals(
                        model,
                        np.flatnonzero(known < 0),
                        state,
                        gibbs.BURN_IN_SWEEPS // 2,
                        _IMPUTATION_COUNT * round_index + seed,
                    )
                    worlds.append(dict(zip(database.codes, np.split(state.copy(), cuts))))
            for name, codes in database.codes.items():
                rows = torch.from_numpy(codes >= 0)
                features = torch.cat([_build_features(database, name, world)[rows] for world in worlds])
                offsets, y = (
                    torch.cat([values[rows]] * len(worlds))
                    for values in (logits[name].detach(), torch.from_numpy(codes))
                )
                self.weights[name] = _fit_regression(features, offsets, y, deviation * len(worlds) ** -0.5)
        return self


def _fit_regression(features: Tensor, offsets: Tensor, y: Tensor, deviation: float) -> Tensor:
    shape = (features.shape[1], offsets.shape[1])

    def compute_log_posterior(flat: Tensor) -> Tensor:
        return (
            -cross_entropy(offsets + features @ flat.view(shape), y, reduction="sum")
            - (flat / deviation).square().sum() / 2
        )

    return maximize_objective(compute_log_posterior, features.new_zeros(shape).flatten()).view(shape)
