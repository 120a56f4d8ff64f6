"""The result of `infer`."""

from typing import NotRequired, TypedDict

from foreknow.logic.horn.probabilities import LearnedProbability


class LearnedWeight(TypedDict):
    line: int
    text: str
    weight: float


class SentenceParse(TypedDict):
    sentence: str
    parse: str
    """The most probable parse, in Penn Treebank brackets."""
    parse_log_probability: float
    probability: float
    """The probability of the sentence, summed over all parses."""
    log_probability: float


class InferenceResult(TypedDict):
    marginals: dict[str, float]
    """The probability of each queried atom."""
    approximate: bool
    converged: bool
    mode: NotRequired[list[str]]
    """With `mode`, the queried atoms that are true in the most probable world."""
    closed: NotRequired[list[str]]
    """For Markov logic, the predicates whose unlisted atoms were taken to be false."""
    weights: NotRequired[list[LearnedWeight]]
    """For Markov logic with `train`."""
    evidence_probability: NotRequired[float]
    """For Horn clauses."""
    learned: NotRequired[list[LearnedProbability]]
    """For Horn clauses with `train`."""
    parses: NotRequired[list[SentenceParse]]
    """For a grammar."""
    grammar: NotRequired[str]
    """For a grammar with `train`: the re-estimated grammar, in NLTK's notation."""
