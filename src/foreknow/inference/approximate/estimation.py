"""Approximate marginals, modes and samples for factor graphs that exceed the compilation budget."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
from scipy import optimize, sparse

from foreknow.errors import ContradictionError, IntractableError
from foreknow.inference.approximate import belief_propagation, gibbs
from foreknow.inference.factor_graph import FactorGraph
from foreknow.numerics.joins import concatenate_ranges

SOLVER_TIMEOUT_SECONDS = 60
_MAX_SAMPLING_STEPS = 4e8
_MAX_SWEEPS = 100_000
_GREEDY_SWEEPS = 5
_MODE_SWEEPS = 40
_STEPS_PER_VARIABLE = 10
_MIN_CHAIN_COUNT = 4
_MIN_BELIEF = 1e-9
_MILP_INFEASIBLE_STATUS = 2
_MILP_RELATIVE_GAP = 0.01
_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Make approximate inference inside the context reproducible, independently of the global generator."""
    token = _GENERATOR.set(torch.Generator().manual_seed(0))
    try:
        yield
    finally:
        _GENERATOR.reset(token)


def _run_in_new_thread[**P, Result](function: Callable[P, Result], *arguments: P.args, **options: P.kwargs) -> Result:
    """HiGHS keeps its worker threads while the calling thread lives, and would deadlock on them after a fork."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def _draw_seed() -> int:
    return int(torch.randint(2**31, (), generator=_GENERATOR.get()))


class ApproximatePosterior:
    """Approximate inference for one example.

    Args:
        graph: The finished factor graph.
        weights: The log weights, preceded by an unused 0.
        fields: A unary log weight for each value of each variable.
    """

    def __init__(self, graph: FactorGraph, weights: np.ndarray, fields: np.ndarray) -> None:
        self.cells, self.weight_counts, forbidden = graph.flattened
        self.value_count = len(fields)
        self.first_value = graph.first_value[:-1]
        potentials = self.weight_counts @ weights
        potentials[: len(fields)] += fields
        potentials[forbidden] = -np.inf
        self.forbidden = np.flatnonzero(potentials == -np.inf)
        self.potentials = potentials.clip(belief_propagation.LOG_ZERO)

    @cached_property
    def beliefs(self) -> belief_propagation.BetheApproximation:
        return belief_propagation.propagate_beliefs(self.cells, self.potentials)

    @property
    def is_feasible(self) -> bool:
        """False if belief propagation finds a contradiction. Only the integer program finds all contradictions."""
        return self.beliefs.cells[self.forbidden].sum() < 0.5

    @cached_property
    def moves(self) -> gibbs.GibbsMoves:
        return gibbs.GibbsMoves.from_graph(self.cells, self.forbidden)

    def _run_sweeps(self, state: np.ndarray, sweep_count: int, seed: int) -> np.ndarray:
        return gibbs.run_sweeps(self.cells, self.moves, self.potentials, state, sweep_count, seed)

    def _is_feasible_state(self, state: np.ndarray) -> bool:
        return gibbs.is_feasible_state(self.cells, self.potentials, state)

    @cached_property
    def _sweep_budget(self) -> float:
        """The number of sweeps that the step budget allows, summed over all chains."""
        return _MAX_SAMPLING_STEPS / (
            len(self.moves.factors) * self.cells.sizes.mean() + _STEPS_PER_VARIABLE * len(self.moves.variables)
        )

    def _start_chain(self) -> tuple[np.ndarray, bool]:
        """Return a state after burn-in, and whether the chain reached feasibility without restarting at the mode."""
        state = np.random.default_rng(_draw_seed()).integers(self.cells.sizes)
        gibbs.evaluate_state(self.cells, self.potentials, state)
        self._run_sweeps(state, gibbs.get_burn_in_sweeps(self._sweep_budget / gibbs.CHAIN_COUNT), _draw_seed())
        return (state, True) if self._is_feasible_state(state) else (self.mode.copy(), False)

    @cached_property
    def sampled_marginals(self) -> tuple[np.ndarray, bool]:
        """The marginals from Gibbs sampling, and whether the chains converged."""
        chain_count = int(np.clip(self._sweep_budget / (4 * gibbs.BURN_IN_SWEEPS), _MIN_CHAIN_COUNT, gibbs.CHAIN_COUNT))
        states, found_feasible_state = zip(*(self._start_chain() for _ in range(chain_count)))
        marginals, converged = gibbs.average_chains(
            lambda sweep_count: np.array([self._run_sweeps(state, sweep_count, _draw_seed()) for state in states]),
            min(self._sweep_budget / chain_count, _MAX_SWEEPS),
        )
        return marginals, converged and sum(found_feasible_state) > chain_count / 2

    def sample(self) -> np.ndarray:
        state, _ = self._start_chain()
        self._run_sweeps(state, gibbs.BURN_IN_SWEEPS, _draw_seed())
        return state

    def _select_best_values(self, scores: np.ndarray) -> np.ndarray:
        variable = np.repeat(np.arange(len(self.first_value)), self.cells.sizes)
        return np.lexsort((-scores, variable))[self.first_value] - self.first_value

    def _solve_integer_program(self, scores: np.ndarray) -> np.ndarray:
        """Return the state without a forbidden cell that maximizes the sum of `scores`, using HiGHS."""
        sizes, first_member, members, first_cell, _ = self.cells
        factors = np.searchsorted(first_cell, self.forbidden, side="right") - 1
        cell_offsets = self.forbidden - first_cell[factors]
        arities = np.diff(first_member)[factors]
        entries = []
        for reverse_axis in range(1, arities.max() + 1):
            rows = np.flatnonzero(arities >= reverse_axis)
            variables = members[first_member[factors[rows] + 1] - reverse_axis]
            cell_offsets[rows], values = np.divmod(cell_offsets[rows], sizes[variables])
            entries.append((rows, first_cell[variables] + values))
        rows, columns = map(np.concatenate, zip(*entries))
        clauses = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(factors), self.value_count))
        one_hot_constraints = sparse.csr_array(
            (
                np.ones(self.value_count),
                concatenate_ranges(self.first_value, sizes),
                np.r_[self.first_value, self.value_count],
            )
        )
        result = _run_in_new_thread(
            optimize.milp,
            -scores,
            constraints=[
                optimize.LinearConstraint(clauses, ub=arities - 1),
                optimize.LinearConstraint(one_hot_constraints, 1, 1),
            ],
            integrality=np.ones(self.value_count),
            bounds=optimize.Bounds(0, 1),
            options={"time_limit": SOLVER_TIMEOUT_SECONDS, "mip_rel_gap": _MILP_RELATIVE_GAP},
        )
        if result.status == _MILP_INFEASIBLE_STATUS:
            raise ContradictionError("No world satisfies all the hard rules and the facts.")
        if result.x is None:
            raise IntractableError(
                f"No world that satisfies the hard rules was found in {SOLVER_TIMEOUT_SECONDS} seconds."
            )
        return self._select_best_values(result.x)

    @cached_property
    def mode(self) -> np.ndarray:
        """A state that satisfies every hard rule, refined by greedy local search."""
        max_marginals = belief_propagation.propagate_beliefs(
            self.cells, self.potentials, use_max_product=True, max_sweeps=_MODE_SWEEPS
        )
        log_marginals = [
            np.log(beliefs.cells[: self.value_count] + _MIN_BELIEF) for beliefs in (self.beliefs, max_marginals)
        ]
        states = [
            state for state in map(self._select_best_values, log_marginals) if self._is_feasible_state(state)
        ] or [self._solve_integer_program(log_marginals[0])]
        for state in states:
            self._run_sweeps(state, _GREEDY_SWEEPS, gibbs.GREEDY_SEED)
        return max(states, key=lambda state: gibbs.evaluate_state(self.cells, self.potentials, state))
