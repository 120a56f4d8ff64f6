"""The random split into training examples and validation or test examples."""

from collections.abc import Sequence

import numpy as np

from foreknow.errors import DataError, format_option

TEST_FRACTION = 0.25
MIN_TEST_COUNT = 30


def split_indices(
    count: int, fraction: float, seed: int | np.random.Generator, *, min_count: int = 0, max_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Divide `range(count)` at random into sorted training indices and sorted validation indices.

    Args:
        count: The number of examples.
        fraction: The fraction to hold out. At least one example always remains for training.
        seed: A seed, or a generator to draw from.
        min_count: If fewer examples than this would be held out, none is.
        max_count: The largest number to hold out.
    """
    validation_count = min(round(fraction * count), max(count - 1, 0), count if max_count is None else max_count)
    if validation_count < min_count:
        validation_count = 0
    validation_indices, training_indices = np.split(np.random.default_rng(seed).permutation(count), [validation_count])
    return np.sort(training_indices), np.sort(validation_indices)


def split_examples[Example](
    examples: Sequence[Example],
    fraction: float,
    seed: int | np.random.Generator,
    *,
    min_count: int = 0,
    max_count: int | None = None,
) -> tuple[list[Example], list[Example]]:
    """Apply `split_indices` to a sequence. Both parts keep its order."""
    training, validation = split_indices(len(examples), fraction, seed, min_count=min_count, max_count=max_count)
    return [examples[index] for index in training], [examples[index] for index in validation]


def split_groups[Example](
    groups: Sequence[Sequence[Example]], fraction: float, seed: int | np.random.Generator
) -> tuple[list[Example], list[Example]]:
    """Hold out `fraction` of the groups, such as documents, and return the examples of both parts."""
    training, validation = split_examples(groups, fraction, seed)
    return [example for group in training for example in group], [example for group in validation for example in group]


def check_test_count(test_count: int, training_count: int) -> None:
    """Raise `DataError` if a comparison would have too few examples for a verdict."""
    if test_count < MIN_TEST_COUNT or not training_count:
        raise DataError(
            f"Too few examples for a verdict: {training_count} to train on and {test_count} to test on, and it takes "
            f"{MIN_TEST_COUNT} to test on. Label at least {round(MIN_TEST_COUNT / TEST_FRACTION)} in all, or give a "
            f"larger {format_option('test')} file."
        )
