"""The validation split is a seeded partition of the requested size."""

import pytest

from foreknow.evaluation.splits import split_examples, split_groups


@pytest.mark.parametrize(
    ("count", "fraction", "limits", "expected_count"),
    [
        (100, 0.2, {}, 20),
        (100, 0.2, {"max_count": 7}, 7),
        (20, 0.2, {"min_count": 5}, 0),
        (2, 0.9, {}, 1),
        (0, 0.5, {}, 0),
    ],
)
def test_the_parts_partition_the_examples(count, fraction, limits, expected_count):
    training, validation = split_examples(range(count), fraction, 0, **limits)
    assert len(validation) == expected_count
    assert sorted(training + validation) == list(range(count))


def test_the_seed_determines_the_split():
    first, repeated, other = (split_examples(range(50), 0.5, seed) for seed in (1, 1, 2))
    assert first == repeated != other


def test_a_group_stays_in_one_part():
    training, validation = split_groups([[group] * 3 for group in range(20)], 0.25, 0)
    assert (len(training), len(validation)) == (45, 15)
    assert not set(training) & set(validation)
