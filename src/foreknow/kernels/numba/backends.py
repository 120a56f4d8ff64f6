"""The `Backend` of each plan type, which converts tensors to arrays and calls the kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foreknow.data.outputs import IGNORE_INDEX
from foreknow.kernels.backend import KernelResult, Semiring
from foreknow.kernels.jit import compile_kernel
from foreknow.kernels.numba import chain, circuit, counted_chain
from foreknow.kernels.plans import Chain, Circuit, CountedChain
from foreknow.kernels.torch.backend import differentiate_plan

type Arrays = Sequence[np.ndarray]


@compile_kernel
def _scale_rows(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply each example's row by its weight. On short rows, broadcasting is several times slower."""
    result = np.empty_like(rows)
    width = rows.size // max(len(rows), 1)
    source = rows.reshape(len(rows), width)
    target = result.reshape(len(rows), width)
    for example in range(len(rows)):
        weight = rows.dtype.type(weights[example])
        for column in range(width):
            target[example, column] = source[example, column] * weight
    return result


def _scale_gradients(gradients: Arrays, requires_grad: Sequence[bool], output_gradient: Tensor) -> list[Tensor | None]:
    weights = np.array(output_gradient.numpy(), dtype=np.float64)
    return [
        torch.from_numpy(_scale_rows(gradient, weights)) if is_required else None
        for gradient, is_required in zip(gradients, requires_grad)
    ]


class _NumbaBackend[Plan](ABC):
    semirings = frozenset({Semiring.LOG, Semiring.MARGINAL, Semiring.MAX})

    def run_query(
        self, plan: Plan, semiring: Semiring, inputs: Sequence[Tensor], use_float32: bool = False
    ) -> KernelResult:
        arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in inputs]
        if semiring is Semiring.LOG:
            requires_grad = [tensor.requires_grad for tensor in inputs]
            totals, gradients = self.compute_marginals(plan, arrays, True, requires_grad)
            log_partition = torch.from_numpy(totals.astype(np.float32) if use_float32 else totals)
            return KernelResult(log_partition, None, partial(_scale_gradients, gradients, requires_grad))
        if semiring is Semiring.MARGINAL:
            _, marginals = self.compute_marginals(plan, arrays, False, [False] * len(arrays))
            return KernelResult(torch.from_numpy(marginals[0]))
        totals, assignment = self.compute_mode(plan, arrays)
        return KernelResult(torch.from_numpy(assignment), torch.from_numpy(np.isfinite(totals)))

    @abstractmethod
    def compute_marginals(
        self, plan: Plan, arrays: Arrays, subtract_prior: bool, requires_grad: Sequence[bool]
    ) -> tuple[np.ndarray, Arrays]:
        """Return the log partition and the marginals of each input; those that are not required may be empty.

        The marginals of log weights are their gradients. With `subtract_prior`, the network's probabilities are
        subtracted from the marginals of the logits, which gives their gradient too.
        """

    @abstractmethod
    def compute_mode(self, plan: Plan, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return a score that is finite for each feasible example, and the assignment with the highest weight."""


class NumbaCircuitBackend(_NumbaBackend[Circuit]):
    @staticmethod
    def _run_kernel(plan: Circuit, arrays: Arrays, use_max_product: bool, subtract_prior: bool) -> Arrays:
        structure = (plan.class_offsets, plan.value_count, plan.first_product, plan.first_link, plan.links)
        return circuit.compute_marginals(plan.boolean_count, *structure, *arrays, use_max_product, subtract_prior)

    def compute_marginals(
        self, plan: Circuit, arrays: Arrays, subtract_prior: bool, requires_grad: Sequence[bool]
    ) -> tuple[np.ndarray, Arrays]:
        totals, *marginals = self._run_kernel(plan, arrays, False, subtract_prior)
        return totals, marginals

    def compute_mode(self, plan: Circuit, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        totals, indicators, _ = self._run_kernel(plan, arrays, True, False)
        return totals, indicators


class NumbaChainBackend(_NumbaBackend[Chain]):
    @staticmethod
    def _get_structure(plan: Chain) -> tuple[np.ndarray | int, ...]:
        trellis = plan.trellis
        lengths = plan.lengths[:, None].astype(np.float64)
        return trellis.source, trellis.symbol, trellis.first_edge, trellis.order, lengths

    def compute_marginals(
        self, plan: Chain, arrays: Arrays, subtract_prior: bool, requires_grad: Sequence[bool]
    ) -> tuple[np.ndarray, Arrays]:
        totals, *marginals, underflow_indices = chain.compute_marginals(
            *self._get_structure(plan), *arrays, subtract_prior, requires_grad[2]
        )
        if len(underflow_indices):
            # The scaled kernel may have underflowed on these examples, so they are recomputed in log space.
            broadcast_arrays = (np.broadcast_to(array, (len(totals), *array.shape[1:])) for array in arrays)
            inputs = [torch.from_numpy(array[underflow_indices]) for array in broadcast_arrays]
            total, logit_marginals, *gradients = differentiate_plan(plan.select_examples(underflow_indices), inputs)
            recomputed = [total, gradients[0] if subtract_prior else logit_marginals, *gradients[1:]]
            for array, values in zip([totals, *marginals], recomputed):
                if array.size:
                    array[underflow_indices] = values.numpy()
        return totals, marginals

    def compute_mode(self, plan: Chain, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        return chain.compute_mode(*self._get_structure(plan), *arrays)


def build_adjacency(plan: CountedChain) -> counted_chain.Adjacency:
    """Index the edges of the trellis by target state and by source state."""
    source = plan.trellis.source
    by_source = source.argsort(kind="stable")
    source_offsets = source[by_source].searchsorted(np.arange(len(plan.next_counts) + 1))
    incoming = (plan.trellis.first_edge, np.arange(len(source)), source)
    return (*incoming, source_offsets, by_source, plan.trellis.target[by_source])


def build_example_weights(plan: CountedChain, example: int, arrays: Arrays) -> tuple[np.ndarray, Arrays]:
    """Return one example's log probabilities, and its log weights of states, of edges and of final counts."""
    logits, scores, edges, final_weights = (array[example % len(array)] for array in arrays)
    length = plan.lengths[example]
    symbol_count = logits.shape[1]
    log_probs = torch.from_numpy(logits[:length]).double().log_softmax(-1).numpy()
    unary = np.full((length + plan.trellis.order, symbol_count + 1), -math.inf)
    unary[:length, :symbol_count] = log_probs + scores[:length] if len(scores) else log_probs
    unary[length:, symbol_count] = 0
    return log_probs, (unary[:, plan.trellis.symbol].copy(order="C"), edges, final_weights)


class NumbaCountedChainBackend(_NumbaBackend[CountedChain]):
    def compute_marginals(
        self, plan: CountedChain, arrays: Arrays, subtract_prior: bool, requires_grad: Sequence[bool]
    ) -> tuple[np.ndarray, Arrays]:
        totals = np.empty(len(plan.lengths))
        adjacency = build_adjacency(plan)
        run_backward = not subtract_prior or any(requires_grad)
        logit_marginals, score_marginals, edge_marginals, count_marginals = (
            np.zeros((len(totals), *array.shape[1:])) for array in arrays
        )
        state_to_symbol = np.eye(arrays[0].shape[2] + 1)[plan.trellis.symbol, :-1]
        for example, length in enumerate(plan.lengths):
            log_probs, weights = build_example_weights(plan, example, arrays)
            state_marginals = np.zeros(weights[0].shape)
            edge_output = edge_marginals[example] if requires_grad[2] else edge_marginals[example, :0]
            outputs = (state_marginals, edge_output, count_marginals[example])
            totals[example] = counted_chain.compute_marginals(
                adjacency, plan.next_counts, *weights, run_backward, *outputs
            )
            if run_backward and np.isfinite(totals[example]):
                marginals = state_marginals[:length] @ state_to_symbol
                score_marginals[example, :length] = marginals[: score_marginals.shape[1]]
                logit_marginals[example, :length] = marginals - np.exp(log_probs) if subtract_prior else marginals
        return totals, [logit_marginals.astype(arrays[0].dtype), score_marginals, edge_marginals, count_marginals]

    def compute_mode(self, plan: CountedChain, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        totals = np.empty(len(plan.lengths))
        symbols = np.full(arrays[0].shape[:2], IGNORE_INDEX)
        adjacency = build_adjacency(plan)
        for example, length in enumerate(plan.lengths):
            _, weights = build_example_weights(plan, example, arrays)
            totals[example], states = counted_chain.compute_mode(adjacency, plan.next_counts, *weights)
            symbols[example, :length] = plan.trellis.symbol[states[:length]]
        return totals, symbols
