"""Probabilistic relational models (Friedman et al. 1999): one Bayesian network for all databases of a schema."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from foreknow.errors import DataError, IntractableError, format_suggestion
from foreknow.inference.approximate.conditionals import compute_aggregate
from foreknow.inference.factor_graph import FactorGraph
from foreknow.inference.posterior import Approximate, GraphCompiler
from foreknow.logic.relational.database import RelationalDatabase, Tables
from foreknow.logic.relational.schema import Parent, Schema, get_table_name
from foreknow.logic.relational.teacher import Axes, PredicateTensors, WorldTeacher, validate_tensors
from foreknow.logic.rules.syntax import RuleSource

MAX_STATES = 300
MAX_CELLS = 100_000
_SUM_TOLERANCE = 1e-4
_MIN_SMOOTHING = 1e-12
_MEAN_DECIMALS = 9


class _GroundNetwork:
    """The network of one database. Weights are each attribute's table, or a table for each row if it has logits."""

    def __init__(self, database: RelationalDatabase, logits: PredicateTensors) -> None:
        self.database = database
        self.graph = FactorGraph(0)
        self.axes = {}
        parents = database.schema.parents
        for name, codes in database.codes.items():
            slots = ~codes
            slots[codes < 0] = self.graph.add_variables(int((codes < 0).sum()), len(database.values[name]))
            self.axes[name] = Axes(slots, [database.keys[get_table_name(name)]], database.values[name])
        self.logits = validate_tensors(self.axes, logits, "logits")
        self.shapes = {
            name: (*map(database.count_values, attribute_parents), len(database.values[name]))
            for name, attribute_parents in parents.items()
        }
        self._check_structure()
        sizes = [self.logits[n].numel() if n in self.logits else math.prod(shape) for n, shape in self.shapes.items()]
        self.starts = np.cumsum([0, *sizes])
        self.graph.constant = np.zeros(1 + sum(sizes))
        for origin, (name, attribute_parents) in enumerate(parents.items()):
            slots = self.axes[name].slots
            shape = self.shapes[name][-1:] if name in self.logits else self.shapes[name]
            parent_slots = (
                []
                if name in self.logits
                else [self._build_parent_slots(name, parent, origin) for parent in attribute_parents]
            )
            row_stride = shape[-1] if name in self.logits else 0
            shifts = self.starts[origin] + np.arange(len(slots)) * row_stride
            self.graph.add(
                np.stack([*parent_slots, slots], 1), 1 + np.arange(math.prod(shape)).reshape(shape), origin, shifts
            )
        self.engine = GraphCompiler(
            self.graph, lambda origin: f"{database.schema.source.name}: {list(parents)[origin]}"
        )

    def _check_structure(self) -> None:
        schema = self.database.schema
        sizes = [len(codes) for codes in self.database.codes.values()]
        first = dict(zip(schema.parents, np.cumsum([0, *sizes])))
        edges = [np.zeros((2, 0), dtype=np.int64)]
        for name, parents in schema.parents.items():
            if (cells := math.prod(self.shapes[name])) > MAX_CELLS:
                raise IntractableError(
                    f"The table of {name} would have {cells:,} cells, and the limit is {MAX_CELLS:,}."
                )
            for parent in parents:
                if parent.is_multivalued and not parent.aggregate:
                    raise schema.source.build_error(
                        parent.position, "this reaches many rows. Put it in mode, min, max, mean or count."
                    )
                edges.append(
                    np.stack(self.database.follow_path(name, parent))
                    + np.array([[first[name]], [first[parent.attribute]]])
                )
        ends = np.concatenate(edges, axis=1)
        graph = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(sum(sizes), sum(sizes)))
        if len(cyclic := ends[0, np.equal(*connected_components(graph, connection="strong")[1][ends])]):
            name = [name for name, start in first.items() if start <= cyclic[0]][-1]
            location = self.database.row_locations[get_table_name(name)][cyclic[0] - first[name]]
            raise DataError(
                f"{location}: {name} depends on itself. A Bayesian network has no cycle; a dependency network may."
            )

    def _build_parent_slots(self, name: str, parent: Parent, origin: int) -> np.ndarray:
        """Return a slot for each row. An aggregate of unknown values becomes a chain of binary functions."""
        rows, ends = self.database.follow_path(name, parent)
        size = len(self.database.values[parent.attribute])
        members = self.axes[parent.attribute].slots[ends]
        result = np.full(len(self.database.codes[name]), ~size)
        if not parent.aggregate:
            result[rows] = members
            return result
        aggregate_index, numbers = self.database.get_aggregate(parent)
        counts = np.zeros((len(result), size))
        rows_by_pattern = defaultdict(list)
        np.add.at(counts, (rows[members < 0], ~members[members < 0]), 1)
        for row, free in enumerate(
            np.split(members[members >= 0], np.searchsorted(rows[members >= 0], range(1, len(result))))[: len(result)]
        ):
            rows_by_pattern[tuple(counts[row]), len(free)].append((row, *free))
        for (known, steps), group in rows_by_pattern.items():
            row_indices, *columns = np.array(group).T
            states = [np.array(known)]
            slots = np.full(len(row_indices), ~(0 if steps else compute_aggregate(aggregate_index, states[0], numbers)))
            for step, column in enumerate(columns, 1):
                next_states = [state + indicator for state in states for indicator in np.eye(size)]
                table = [compute_aggregate(aggregate_index, state, numbers) for state in next_states]
                if step < steps:
                    keys = {
                        "mode": list(map(tuple, next_states)),
                        "mean": [round(state @ numbers, _MEAN_DECIMALS) for state in next_states],
                    }.get(parent.aggregate, table)
                    state_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
                    table = [state_indices[key] for key in keys]
                    states = list(dict(zip(keys, next_states)).values())
                if len(states) > MAX_STATES:
                    raise IntractableError(
                        f"{self.database.row_locations[get_table_name(name)][row_indices[0]]}: "
                        f"the {parent.aggregate} of {steps} "
                        f"unknown values of {parent.attribute} needs over {MAX_STATES} states. "
                        "Use min, max or count, or a dependency network."
                    )
                width = len(states) if step < steps else self.database.count_values(parent)
                slots = self.graph.define(np.c_[slots, column], np.reshape(table, (-1, size)), width, origin)
            result[row_indices] = slots
        return result

    def build_weights(self, tables: Mapping[str, Tensor]) -> Tensor:
        log_tables = (
            self.logits[n].double().log_softmax(-1) if n in self.logits else tables[n].log() for n in self.shapes
        )
        return torch.cat([table.flatten() for table in log_tables])

    def build_teacher(self, weights: Tensor, approximate: Approximate) -> WorldTeacher:
        fields = torch.zeros(int(self.graph.first_value[-1]), dtype=torch.float64)
        return WorldTeacher(self.engine, self.axes, weights, fields, self.logits, approximate)


class RelationalModel:
    """A probabilistic relational model: a Bayesian network template over the attributes of linked tables.

    Args:
        text: A schema, or the `Path` of a file that holds one.

    Attributes:
        values: For each attribute, its values in the order of the tensors' axes.
        tables: For each attribute, its conditional probabilities, `(*parent values, values)`.

    Example:
        >>> import foreknow as fk
        >>> model = fk.RelationalModel("day.rain: no, yes\\nday.wet: no, yes <- rain")
        >>> model.tables = {"day.rain": [0.8, 0.2], "day.wet": [[0.9, 0.1], [0.1, 0.9]]}
        >>> q = model({"day": [{"id": "monday", "rain": "?", "wet": "yes"}]})
        >>> round(q.probabilities()["day.rain(monday,yes)"], 3)
        0.692
    """

    def __init__(self, text: str | os.PathLike[str] | RuleSource) -> None:
        self.schema = Schema(RuleSource.from_text(text, "schema"))
        self.values = dict(self.schema.values)
        self.tables: dict[str, Tensor] = {}

    def _validate_table(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tables:
            raise DataError(f"{name} has no probabilities yet. Call fit, set tables[{name!r}], or give it logits.")
        if (table := torch.as_tensor(self.tables[name], dtype=torch.float64).cpu()).shape != shape:
            raise DataError(f"tables[{name!r}] must have shape {shape}, not {tuple(table.shape)}.")
        is_valid = ((table.sum(-1) - 1).abs() < _SUM_TOLERANCE) & (table >= 0).all(-1)
        if len(invalid_rows := (~is_valid).reshape(*shape[:-1], 1).nonzero()):
            index = tuple(invalid_rows[0, :-1].tolist())
            raise DataError(
                f"tables[{name!r}]{list(index) or ''} is {table[index].tolist()}: "
                "probabilities are at least 0 and sum to 1."
            )
        return table

    def __call__(
        self, tables: Tables, logits: PredicateTensors = None, approximate: Approximate = None
    ) -> WorldTeacher:
        """Return the posterior of the blank cells. Its `log_partition` is the log probability of the known cells.

        Args:
            tables: For each table's name, a path, a DataFrame or a list of dicts.
            logits: For some attributes, `(rows, values)` in place of their conditional probabilities.
            approximate: "sampling" (or True) or "propagation". By default inference is exact.
        """
        if unknown_names := [name for name in self.tables if name not in self.schema.parents]:
            hint = format_suggestion(unknown_names[0], self.schema.parents)
            raise DataError(f"The schema has no attribute {unknown_names[0]!r}.{hint}")
        network = _GroundNetwork(RelationalDatabase(self.schema, tables, self.values), logits)
        checked_tables = {
            name: self._validate_table(name, shape)
            for name, shape in network.shapes.items()
            if name not in network.logits
        }
        return network.build_teacher(network.build_weights(checked_tables), approximate)

    def fit(
        self,
        tables: Tables,
        logits: PredicateTensors = None,
        approximate: Approximate = None,
        smoothing: float = 1.0,
        rounds: int = 10,
    ) -> "RelationalModel":
        """Estimate the conditional probabilities by counting, and return the model.

        Args:
            tables: As in `__call__`, like `logits` and `approximate`.
            smoothing: The pseudo-count that is added to each cell.
            rounds: The number of rounds of expectation maximization, if any cell is blank.
        """
        network = _GroundNetwork(RelationalDatabase(self.schema, tables, self.schema.values), logits)
        self.values = network.database.values
        counts = torch.from_numpy(network.graph.constant[1:])
        self.tables = {}
        for round_index in range(1 + rounds if network.graph.sizes else 1):
            if round_index:
                with torch.enable_grad():
                    weights = network.build_weights(self.tables).detach().requires_grad_()
                    counts = torch.autograd.grad(network.build_teacher(weights, approximate).log_partition, weights)[0]
            for (name, shape), table_counts in zip(
                network.shapes.items(), counts.split(np.diff(network.starts).tolist())
            ):
                if name not in network.logits:
                    table = table_counts.view(shape) + max(smoothing, _MIN_SMOOTHING)
                    # Random initialization breaks the symmetry between the values of a latent attribute.
                    if not round_index and not table_counts.any() and network.graph.sizes:
                        table = table * (
                            1 + torch.rand(shape, generator=torch.Generator().manual_seed(len(self.tables)))
                        )
                    self.tables[name] = table / table.sum(-1, keepdim=True)
        return self
