"""Kernels for a `Circuit`: an upward pass in log space, then a downward pass of probability flows."""

import math

import numpy as np

from foreknow.kernels.jit import compile_kernel, inline
from foreknow.kernels.numba.simd import (
    LANE_COUNT,
    Vector,
    allocate_rows,
    broadcast,
    exp,
    get_row,
    load_batch,
    log,
    maximum,
    propagate_nan,
    select_greater,
    set_row,
    store_batch,
)

_MAX_FACTORS = 512
"""This many sigmoid denominators, each at most 2, multiply without overflow."""


@inline
def _compute_product(first_link: np.ndarray, links: np.ndarray, value: np.ndarray, product: int) -> Vector:
    term = broadcast(0.0)
    for link in range(first_link[product], first_link[product + 1]):
        term = term + get_row(value, links[link])
    return term


@compile_kernel
def _propagate_upward(
    first_product: np.ndarray,
    first_link: np.ndarray,
    links: np.ndarray,
    use_max_product: bool,
    value: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Fill `value` with each node's log value, and `fractions` with each product's fraction of its node's value."""
    leaf_count = len(value) - len(first_product) + 1
    for node in range(len(first_product) - 1):
        start = first_product[node]
        stop = first_product[node + 1]
        if stop - start == 1:
            set_row(fractions, start, broadcast(1.0))
            result = _compute_product(first_link, links, value, start)
        elif stop - start == 2 and not use_max_product:
            first_term = _compute_product(first_link, links, value, start)
            second_term = _compute_product(first_link, links, value, start + 1)
            peak = maximum(first_term, second_term)
            ratio = exp(select_greater(first_term, second_term, second_term, first_term) - peak)
            larger = 1.0 / (1.0 + ratio)
            set_row(fractions, start, select_greater(first_term, second_term, larger, larger * ratio))
            set_row(fractions, start + 1, select_greater(first_term, second_term, larger * ratio, larger))
            result = peak + log(1.0 + ratio)
        else:
            peak = broadcast(-math.inf)
            best_product = broadcast(start)
            total = broadcast(0.0)
            for product in range(start, stop):
                term = _compute_product(first_link, links, value, product)
                set_row(fractions, product, term)
                best_product = select_greater(term, peak, product, best_product)
                peak = maximum(term, peak)
            for product in range(start, stop):
                if use_max_product:
                    weight = select_greater(0.5, (best_product - product) * (best_product - product), 1.0, 0.0)
                else:
                    weight = exp(get_row(fractions, product) - peak)
                set_row(fractions, product, weight)
                total = total + weight
            scale = 1.0 / maximum(total, 1.0)
            for product in range(start, stop):
                set_row(fractions, product, get_row(fractions, product) * scale)
            result = peak if use_max_product else peak + log(total)
        set_row(value, leaf_count + node, result)


@compile_kernel
def _propagate_downward(
    first_product: np.ndarray, first_link: np.ndarray, links: np.ndarray, fractions: np.ndarray, flow: np.ndarray
) -> None:
    """Replace the log values in `flow` with the probability that each node is part of the assignment."""
    leaf_count = len(flow) - len(first_product) + 1
    root = len(flow) - 1
    set_row(flow, root, select_greater(get_row(flow, root), -math.inf, 1.0, 0.0))
    for node in range(root):
        set_row(flow, node, broadcast(0.0))
    for node in range(len(first_product) - 2, -1, -1):
        incoming = get_row(flow, leaf_count + node)
        for product in range(first_product[node], first_product[node + 1]):
            outgoing = incoming * get_row(fractions, product)
            for link in range(first_link[product], first_link[product + 1]):
                set_row(flow, links[link], get_row(flow, links[link]) + outgoing)


@compile_kernel
def _initialize_leaves(
    boolean_count: int, class_offsets: np.ndarray, prior: np.ndarray, value: np.ndarray, offset: np.ndarray
) -> None:
    """Add the logits in `prior` to their leaves and convert them to probabilities. `offset` gets the log normalizer."""
    log_normalizer = broadcast(0.0)
    denominator = broadcast(1.0)
    for bit in range(boolean_count):
        logit = get_row(prior, bit)
        false = select_greater(logit, 0.0, 0.0 - logit, 0.0)
        true = select_greater(logit, 0.0, 0.0, logit)
        set_row(value, 2 * bit, false)
        set_row(value, 2 * bit + 1, true)
        odds = exp(false + true)
        set_row(prior, bit, select_greater(logit, 0.0, 1.0, odds) / (1.0 + odds))
        denominator = denominator * (1.0 + odds) + propagate_nan(true)
        if bit % _MAX_FACTORS == _MAX_FACTORS - 1:
            log_normalizer = log_normalizer + log(denominator) + propagate_nan(denominator)
            denominator = broadcast(1.0)
    for group in range(len(class_offsets) - 1):
        start = boolean_count + class_offsets[group]
        stop = boolean_count + class_offsets[group + 1]
        peak = broadcast(-math.inf)
        total = broadcast(0.0)
        for column in range(start, stop):
            peak = maximum(get_row(prior, column), peak)
        for column in range(start, stop):
            shifted = get_row(prior, column) - peak
            set_row(value, boolean_count + column, get_row(value, boolean_count + column) + shifted)
            set_row(prior, column, exp(shifted))
            total = total + get_row(prior, column) + propagate_nan(shifted)
        inverse = 1.0 / total
        for column in range(start, stop):
            set_row(prior, column, get_row(prior, column) * inverse)
        log_normalizer = log_normalizer + log(total) + propagate_nan(total)
    set_row(offset, 0, log_normalizer + log(denominator) + propagate_nan(denominator))


@compile_kernel
def compute_marginals(
    boolean_count: int,
    class_offsets: np.ndarray,
    value_count: int,
    first_product: np.ndarray,
    first_link: np.ndarray,
    links: np.ndarray,
    logits: np.ndarray,
    scores: np.ndarray,
    use_max_product: bool,
    subtract_prior: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log partition and the marginals of logits and scores; with `use_max_product`, the mode's indicators.

    `subtract_prior` subtracts the network's probabilities from the first marginals, which gives the logits' gradient.
    """
    example_count, column_count = logits.shape
    leaf_count = 2 * boolean_count + value_count
    value = allocate_rows(leaf_count + len(first_product) - 1)
    fractions = allocate_rows(len(first_link) - 1)
    prior = allocate_rows(column_count)
    result = allocate_rows(1)
    totals = np.empty((example_count, 1))
    marginals = np.empty_like(logits)
    score_marginals = np.empty_like(scores)
    for start in range(0, example_count, LANE_COUNT):
        load_batch(logits, start, prior)
        value[2 * boolean_count : leaf_count] = 0.0
        load_batch(scores, start, value[2 * boolean_count : leaf_count])
        _initialize_leaves(boolean_count, class_offsets, prior, value, result)
        _propagate_upward(first_product, first_link, links, use_max_product, value, fractions)
        total = get_row(value, len(value) - 1) - get_row(result, 0)
        set_row(result, 0, total)
        _propagate_downward(first_product, first_link, links, fractions, value)
        prior_weight = select_greater(total, -math.inf, 1.0 if subtract_prior else 0.0, 0.0)
        for column in range(column_count):
            set_row(
                prior,
                column,
                get_row(value, min(2 * column + 1, boolean_count + column)) - prior_weight * get_row(prior, column),
            )
        store_batch(result, start, totals)
        store_batch(prior, start, marginals)
        store_batch(value[2 * boolean_count : leaf_count], start, score_marginals)
    return totals.reshape(example_count), marginals, score_marginals
