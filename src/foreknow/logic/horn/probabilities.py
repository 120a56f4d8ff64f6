"""The probabilities of a ground program's choices: stated, learned, or given by a network's logits."""

import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from foreknow.errors import DataError
from foreknow.logic.horn.clauses import HornClause
from foreknow.logic.horn.grounding import Choice
from foreknow.logic.horn.terms import format_term

_NOT_LEARNED = -1


class LearnedProbability(TypedDict):
    line: int
    head: str
    probability: float


def _compute_initial_logits(clause: HornClause) -> Tensor:
    """Return logits for the learned heads. A single one competes with "no head"; several divide the remainder."""
    annotations = [annotation for annotation in clause.annotations if annotation.is_learned]
    probabilities = [
        1 / max(len(annotations), 2) if isinstance(term, int) else clause.evaluate_probability(term, location)
        for term, _, location in annotations
    ]
    if not all(0 < probability < 1 for probability in probabilities):
        raise clause.source.build_error(
            annotations[0].location, "a probability that is learned starts above 0 and below 1."
        )
    if len(annotations) == 1:
        probabilities.append(1 - probabilities[0])
    return torch.tensor(probabilities, dtype=torch.float64).log()


class ChoiceProbabilities:
    """Maps `parameters`, the logits of the learned clauses, to log probabilities `(examples, values)`.

    The values of a choice are its heads and then "no head". Call `add_choices` after the ground program has grown.
    """

    def __init__(self, clauses: Sequence[HornClause]) -> None:
        self.learned_clauses = {
            index: clause
            for index, clause in enumerate(clauses)
            if any(annotation.is_learned for annotation in clause.annotations)
        }
        initial_logits = list(map(_compute_initial_logits, self.learned_clauses.values()))
        self.initial_parameters = torch.cat([torch.zeros(0, dtype=torch.float64), *initial_logits])
        self._parameter_counts = list(map(len, initial_logits))
        self._parameter_offsets = dict(zip(self.learned_clauses, np.cumsum([0, *self._parameter_counts])))
        self._stated_probabilities = np.zeros(0)
        self._parameter_indices = np.zeros(0, dtype=np.int64)
        self.first_value = np.zeros(1, dtype=np.int64)
        """The index of each choice's first value, and then the number of values."""

    def add_choices(self, choices: Sequence[Choice]) -> None:
        """Index those of `choices`, all the choices of the ground program, that are new since the last call."""
        new_choices = choices[len(self.first_value) - 1 :]
        stated = []
        parameter_indices = []
        for clause_index, heads, probabilities in new_choices:
            learned = [index for index, probability in enumerate(probabilities) if math.isnan(probability)]
            if len(learned) == 1:
                learned.append(len(heads))
            for index, probability in enumerate(probabilities):
                if index in learned:
                    stated.append(probabilities[-1])
                    parameter_indices.append(self._parameter_offsets[clause_index] + learned.index(index))
                else:
                    stated.append(0 if learned and index == len(heads) else probability)
                    parameter_indices.append(_NOT_LEARNED)
        if new_choices:
            value_counts = [len(choice.probabilities) for choice in new_choices]
            self._stated_probabilities = np.r_[self._stated_probabilities, stated]
            self._parameter_indices = np.r_[self._parameter_indices, parameter_indices]
            self.first_value = np.r_[self.first_value, self.first_value[-1] + np.cumsum(value_counts)]

    def _normalize(self, parameters: Tensor) -> list[Tensor]:
        return [logits.log_softmax(0) for logits in parameters.cpu().double().split(self._parameter_counts)]

    def describe_learned(self, parameters: Tensor) -> Iterator[LearnedProbability]:
        """Yield the line, the text and the probability of each learned head."""
        for clause, log_probabilities in zip(self.learned_clauses.values(), self._normalize(parameters)):
            names = [name.split()[0] for name in clause.variables]
            heads = [head for head, annotation in zip(clause.heads, clause.annotations) if annotation.is_learned]
            remainder = clause.compute_probabilities([annotation.term for annotation in clause.annotations])[-1]
            for head, probability in zip(heads, (log_probabilities.exp() * remainder).tolist()):
                yield {"line": head.location[0], "head": format_term(head.atom, names), "probability": probability}

    def compute_log_probabilities(self, parameters: Tensor) -> Tensor:
        stated = torch.from_numpy(self._stated_probabilities).log()
        learned = torch.cat([*self._normalize(parameters), stated.new_zeros(1)])
        return (stated + learned[torch.from_numpy(self._parameter_indices)])[None]

    def apply_logits(self, log_probabilities: Tensor, choice_indices: list[int], logits: Tensor, name: str) -> Tensor:
        """Replace the probabilities of some choices, which have the same heads, by those that `logits` give."""
        head_count = int(np.diff(self.first_value)[choice_indices[0]]) - 1
        values = logits.cpu().double()
        if head_count == 1:
            values = logsigmoid(torch.stack([values, -values], -1))
        elif values.shape[-1:] == (head_count,):
            values = pad(values.log_softmax(-1), (0, 1), value=-math.inf)
        else:
            values = values.new_zeros(0)
        if values.shape[-1] != head_count + 1 or values.ndim > 2 or logits.isnan().any():
            raise DataError(
                f"{name} must hold numbers, {head_count} for each example, not shape {tuple(logits.shape)}."
            )
        values = values.reshape(-1, head_count + 1)
        if len(values) not in (1, len(log_probabilities)) and len(log_probabilities) > 1:
            raise DataError(f"{name} has {len(values)} examples, and those before it have {len(log_probabilities)}.")
        row_count = max(len(log_probabilities), len(values))
        value_indices = (self.first_value[choice_indices, None] + np.arange(head_count + 1)).ravel()
        return log_probabilities.expand(row_count, -1).index_copy(
            1, torch.from_numpy(value_indices), values.repeat(1, len(choice_indices)).expand(row_count, -1)
        )
