"""The known answers to queries (head, relation, ?), and the filtered rank of an answer."""

import numpy as np
from torch import Tensor

from foreknow.numerics.joins import expand_ranges, sort_unique

AnswerPairs = tuple[np.ndarray, np.ndarray]


def add_inverse_triples(triples: np.ndarray, relation_count: int) -> np.ndarray:
    """Append each triple reversed. The inverse of relation `r` is `relation_count + r`."""
    return np.concatenate([triples, triples[:, ::-1] + [0, relation_count, 0]])


class AnswerIndex:
    """The distinct `triples` `(facts, 3)` and their inverses, grouped by head and relation."""

    def __init__(self, triples: np.ndarray, entity_count: int, relation_count: int) -> None:
        heads, relations, tails = add_inverse_triples(triples, relation_count).T
        self._edge_type_count = 2 * relation_count
        self._entity_count = entity_count
        self._keys, self._tails = np.divmod(
            sort_unique((heads * self._edge_type_count + relations) * entity_count + tails), entity_count
        )

    def __len__(self) -> int:
        return len(self._keys)

    def list_queries(self) -> np.ndarray:
        """Return `(queries, 2)`: every head and relation that has an answer."""
        return np.stack(np.divmod(sort_unique(self._keys), self._edge_type_count), axis=1)

    def find_answers(self, queries: np.ndarray) -> AnswerPairs:
        """Return each answer's row in `queries`, and its tail."""
        keys = queries[:, 0] * self._edge_type_count + queries[:, 1]
        starts = np.searchsorted(self._keys, keys)
        rows, indices = expand_ranges(starts, np.searchsorted(self._keys, keys, side="right") - starts)
        return rows, self._tails[indices]

    def contains_triples(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the `triples` that are in the index."""
        known_keys = self._keys * self._entity_count + self._tails
        keys = (triples[:, 0] * self._edge_type_count + triples[:, 1]) * self._entity_count + triples[:, 2]
        return np.append(known_keys, -1)[np.searchsorted(known_keys, keys)] == keys


def compute_filtered_ranks(scores: Tensor, targets: AnswerPairs, known: AnswerPairs) -> np.ndarray:
    """Return the rank of each target among the entities that are not known answers to its query.

    Ties share the mean of their ranks, so a model that scores everything alike ranks at chance.

    Args:
        scores: `(queries, entities)`, which this overwrites.
        targets: The rows and tails to rank, as `AnswerIndex.find_answers` returns them. They count as known.
        known: The rows and tails to filter out.
    """
    table = scores.float().numpy(force=True)
    target_scores = table[targets]
    table[known] = table[targets] = np.nan
    return np.array(
        [
            1 + (np.count_nonzero(table[row] > score) + np.count_nonzero(table[row] >= score)) / 2
            for row, score in zip(targets[0].tolist(), target_scores)
        ]
    )
