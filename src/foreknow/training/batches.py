"""Minibatch sampling and reservoir sampling."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_BATCHES_PER_BUCKET = 8


def iterate_shuffled_batches(lengths: Sequence[int], size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of at most `size` indices into `lengths` indefinitely, reshuffled for each epoch.

    Each bucket of `_BATCHES_PER_BUCKET` batches is sorted by length, which reduces padding.
    """
    length_array = np.asarray(lengths)
    while True:
        batches = np.array_split(rng.permutation(len(length_array)), math.ceil(len(length_array) / size))
        for start in range(0, len(batches), _BATCHES_PER_BUCKET):
            bucket = batches[start : start + _BATCHES_PER_BUCKET]
            indices = np.concatenate(bucket)
            sorted_batches = np.array_split(indices[np.argsort(length_array[indices], kind="stable")], len(bucket))
            yield from (sorted_batches[index] for index in rng.permutation(len(sorted_batches)))


class _ReservoirEntry[Item](NamedTuple):
    priority: float
    stream_index: int
    items: list[Item]


def sample_reservoir[Item](groups: Iterable[list[Item]], size: int, rng: np.random.Generator) -> list[Item]:
    """Sample complete groups from a stream until they hold at least `size` items. Return the items in stream order."""
    heap: list[_ReservoirEntry[Item]] = []
    item_count = 0
    for stream_index, group in enumerate(groups):
        heapq.heappush(heap, _ReservoirEntry(rng.random(), stream_index, group))
        item_count += len(group)
        while item_count - len(heap[0].items) >= size:
            item_count -= len(heapq.heappop(heap).items)
    return [item for entry in sorted(heap, key=lambda entry: entry.stream_index) for item in entry.items]
