"""Queries on a factor graph: exact through a circuit, or approximate on request."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import permutations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from foreknow.errors import ContradictionError, DataError, IntractableError, format_option, format_truncated
from foreknow.inference.approximate.estimation import ApproximatePosterior
from foreknow.inference.compiler.formulas import TableFormula
from foreknow.inference.compiler.planner import (
    CompilationBudgetError,
    ComponentError,
    UnsatisfiableError,
    compile_circuit,
)
from foreknow.inference.factor_graph import FORBIDDEN, FactorGraph
from foreknow.inference.query import Query
from foreknow.kernels.plans import Circuit

APPROXIMATION_METHODS = ("sampling", "propagation")
MAX_EXACT_SIZE = 200_000
"""The limit on variables plus factors. Above it, even exhausting the compilation budget would take minutes."""
_MAX_CORE_DEGREE = 60
"""The treewidth is at least the degeneracy, and a circuit for soft factors is exponential in the treewidth."""
Approximate = str | bool | None


def resolve_approximation(approximate: Approximate) -> str | None:
    """Return the name of the approximation method, or None for exact inference. True selects "sampling"."""
    if approximate and approximate not in (True, *APPROXIMATION_METHODS):
        raise DataError(f"{format_option('approximate')} must be 'sampling' or 'propagation', got {approximate!r}.")
    return APPROXIMATION_METHODS[0] if approximate is True else approximate or None


def _format_hint() -> str:
    return (
        f"Set {format_option('approximate', 'sampling')} (Gibbs sampling) or "
        f"{format_option('approximate', 'propagation')} (loopy belief propagation, which is faster but less accurate)."
    )


def _build_component_error(error: ComponentError, source_locations: Sequence[str]) -> Exception:
    """Return the error for a component that failed to compile, listing the `source_locations` of its formulas."""
    formatted_locations = format_truncated(list(dict.fromkeys(source_locations)), separator="\n  ")
    if isinstance(error, UnsatisfiableError):
        return ContradictionError(f"No world satisfies the facts and these hard rules:\n  {formatted_locations}")
    return IntractableError(
        f"Exact inference exceeds the compilation budget for these rules:\n  {formatted_locations}\n{_format_hint()}"
    )


def _find_dense_origins(graph: FactorGraph) -> list[int]:
    """Return the origins of the factors in a subgraph whose variables all have over `_MAX_CORE_DEGREE` neighbours.

    Hard factors can make a dense graph tractable, so a graph that has any gives an empty list.
    """
    couplings = [factors for factors in graph.factors if factors.table.ndim > 1]
    if not couplings or any((factors.table == FORBIDDEN).any() for factors in graph.factors):
        return []
    edges = [factors.scopes[:, pair] for factors in couplings for pair in permutations(range(factors.table.ndim), 2)]
    endpoints = np.concatenate(edges).T
    adjacency = sparse.csr_array((np.ones(endpoints.shape[1]), tuple(endpoints)), shape=(len(graph.sizes),) * 2).sign()
    in_core = np.ones(len(graph.sizes), dtype=bool)
    while (is_removed := in_core & (adjacency @ in_core <= _MAX_CORE_DEGREE)).any():
        in_core &= ~is_removed
    return sorted({factors.origin for factors in couplings if in_core[factors.scopes].all(1).any()})


class GraphCompiler:
    """Compiles a finished factor graph on its first exact query. `describe` formats the origin of a factor."""

    def __init__(self, graph: FactorGraph, describe: Callable[[int], str]) -> None:
        self.graph = graph
        self.describe = describe

    @cached_property
    def compiled(self) -> tuple[Circuit, np.ndarray]:
        """The circuit, and `(3, entries)` leaf indices, weight indices and multiplicities that give its log weights.

        A weighted factor gets a hidden variable, whose value selects the weight that applies.
        """
        hidden_sizes: list[int] = []
        graph = self.graph
        formulas = []
        origins = []
        entries = [np.zeros((3, 0), dtype=np.int64)]
        if (
            size := len(graph.sizes) + sum(len(factors.scopes) for factors in graph.factors if factors.table.ndim > 1)
        ) > MAX_EXACT_SIZE:
            raise IntractableError(
                f"Exact inference takes at most {MAX_EXACT_SIZE:,} unknowns and factors, got {size:,}. {_format_hint()}"
            )
        if dense_origins := _find_dense_origins(graph):
            raise _build_component_error(CompilationBudgetError(()), list(map(self.describe, dense_origins)))
        leaf_count = int(graph.first_value[-1])
        for scopes, table, shifts, counts, origin, _ in graph.factors:
            codes = np.unique(table[table != FORBIDDEN])
            allowed = table != FORBIDDEN
            if table.ndim == 1:
                codes = table
                starts = graph.first_value[scopes[:, 0]]
            else:
                starts = leaf_count + len(codes) * np.arange(len(scopes))
            if table.ndim > 1 and codes.any():
                scopes = np.c_[scopes, len(graph.sizes) + len(hidden_sizes) + np.arange(len(scopes))]
                hidden_sizes += [len(codes)] * len(scopes)
                allowed = table[..., None] == codes
                leaf_count = leaf_count + len(codes) * len(scopes)
            entries += [
                np.stack([starts + index, shifts + codes[index], counts]) for index in np.flatnonzero(codes > 0)
            ]
            if not allowed.all():
                values = tuple(allowed.ravel().astype(int).tolist())
                formulas += [TableFormula(tuple(scope), values) for scope in scopes.tolist()]
                origins += [origin] * len(scopes)
        try:
            return compile_circuit(0, graph.sizes, hidden_sizes, formulas, fail_fast=True), np.concatenate(
                entries, axis=1
            )
        except ComponentError as error:
            raise _build_component_error(
                error, [self.describe(index) for index in sorted({origins[index] for index in error.formulas})]
            ) from None


class FactorGraphPosterior:
    """The distribution that a factor graph defines.

    Exact results are differentiable. Of the approximate results only `log_partition` is, and it always comes from
    belief propagation.

    Args:
        engine: The graph and its compiled circuit.
        weights: `(weights,)`, the log weights that the factors index.
        fields: `(values,)`, a unary log weight for each value of each variable.
        approximate: The approximation method, or None for exact inference.
    """

    def __init__(self, engine: GraphCompiler, weights: Tensor, fields: Tensor, approximate: Approximate = None) -> None:
        self.graph = engine.graph
        self.method = resolve_approximation(approximate) if engine.graph.sizes else None
        self.weights = torch.nn.functional.pad(weights.cpu().double(), (1, 0))
        self.fields = fields.cpu().double()
        if self.weights.isnan().any() or self.fields.isnan().any():
            raise DataError("The logits hold NaN.")
        if self.method:
            self.estimate = ApproximatePosterior(
                self.graph, self.weights.detach().numpy(), self.fields.detach().numpy()
            )
        elif self.graph.sizes:
            circuit, entries = engine.compiled
            leaf_indices, weight_indices, counts = torch.from_numpy(entries)
            scores = torch.nn.functional.pad(self.fields, (0, circuit.value_count - len(fields)))
            scores = scores.index_add(0, leaf_indices, self.weights[weight_indices] * counts)
            self._exact = Query(circuit, torch.zeros_like(self.fields)[None], scores[None])

    @staticmethod
    def _sum_weighted(counts: np.ndarray, log_weights: Tensor) -> Tensor:
        return torch.from_numpy(counts[counts > 0]) @ log_weights[torch.from_numpy(counts > 0)]

    @property
    def log_partition(self) -> Tensor:
        constant = self._sum_weighted(self.graph.constant, self.weights)
        if not self.graph.sizes:
            return constant
        if not self.method:
            return constant + self._exact.log_partition()[0] + np.log(self.graph.sizes).sum()
        if not self.estimate.is_feasible:
            return constant.new_tensor(-math.inf)
        cells = self.estimate.beliefs.cells.copy()
        cells[self.estimate.forbidden] = 0
        energy = self._sum_weighted(cells @ self.estimate.weight_counts, self.weights)
        return (
            constant
            + energy
            + self._sum_weighted(cells[: len(self.fields)], self.fields)
            + self.estimate.beliefs.entropy
        )

    @property
    def marginals(self) -> Tensor:
        """`(values,)`. Under sampling, the entries of variables that are functions of others are 0."""
        if not self.method:
            return self._exact.compute_marginals()[0] if self.graph.sizes else self.fields
        if self.method == "sampling":
            return torch.from_numpy(self.estimate.sampled_marginals[0])
        if len(self.estimate.forbidden):
            self.decode_state(sample=False)  # This raises for the contradictions that propagation misses.
        return torch.from_numpy(self.estimate.beliefs.cells[: len(self.fields)])

    @property
    def converged(self) -> bool:
        if self.method == "sampling":
            return self.estimate.sampled_marginals[1]
        return not self.method or self.estimate.beliefs.converged

    def decode_state(self, sample: bool) -> np.ndarray:
        """Return a value for each variable that satisfies every hard rule: the mode or, with `sample`, a sample."""
        if self.method:
            return self.estimate.sample() if sample else self.estimate.mode
        if not self.graph.sizes:
            return np.zeros(0, dtype=np.int64)
        is_feasible, indicators = self._exact.decode_assignment(sample)
        if not is_feasible.all():
            raise ContradictionError("The logits and the facts leave no world that satisfies the hard rules.")
        return np.flatnonzero(indicators[0].numpy() > 0.5) - self.graph.first_value[:-1]
