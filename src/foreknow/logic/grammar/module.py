"""A probabilistic context-free grammar as an `nn.Module`."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.outputs import Tags
from foreknow.data.sources import Data
from foreknow.errors import ContradictionError, DataError, IntractableError, format_suggestion
from foreknow.io.examples import read_sentences
from foreknow.io.text import read_text
from foreknow.logic.grammar.notation import Production, Terminal, read_grammar, write_grammar
from foreknow.logic.grammar.parsing import ChartParser
from foreknow.logic.grammar.teacher import GrammarTeacher, compute_log_total, create_generator
from foreknow.logic.grammar.trees import Tree, read_trees
from foreknow.logic.rules.syntax import RuleSource
from foreknow.numerics.segments import segment_logsumexp

Sentence = str | Sequence[str]
UNKNOWN = "<unknown>"
_MIN_SUGGESTION_SIMILARITY = 0.5
_PROBABILITY_DIGITS = 12
_MAX_SAMPLE_NODES = 100_000


def _load_trees(inputs: Data) -> Iterator[Tree]:
    for index, item in enumerate([inputs] if isinstance(inputs, str | os.PathLike | Tree) else inputs, 1):
        if isinstance(item, os.PathLike):
            files = sorted(Path(item).glob("[!.]*")) if Path(item).is_dir() else [item]
            yield from (tree for file in files for tree in read_trees(read_text(file), str(file)))
        else:
            yield from [item] if isinstance(item, Tree) else read_trees(str(item), f"tree {index}")


class Grammar(nn.Module):
    """A probabilistic context-free grammar.

    Methods that take `rule_logits`, `(rules,)`, use their softmax over each nonterminal's rules in place of the stated
    probabilities. A sentence is a list of tokens, or a string with spaces between them.

    Args:
        text: Rules in NLTK's notation, or the `Path` of a file of them. Without probabilities, each rule has weight 1.
        outputs: The tags that the grammar's terminals denote. It is required to call the grammar on a tagger's logits.

    Example:
        >>> import foreknow as fk
        >>> grammar = fk.Grammar("S -> 'a' S [0.25] | 'b' [0.75]")
        >>> print(grammar.parse("a b")[0])
        (S a (S b))
        >>> round(grammar.log_prob("a b").exp().item(), 4)
        0.1875
    """

    log_weights: Tensor

    def __init__(self, text: str | os.PathLike[str] | RuleSource | tuple, outputs: Tags | None = None) -> None:
        super().__init__()
        self.start, weights, self.weighted = (
            text if isinstance(text, tuple) else read_grammar(RuleSource.from_text(text, "grammar"))
        )
        self.rules = list(weights)
        self.outputs = outputs
        self._parser = ChartParser(self.start, self.rules)
        self.register_buffer("log_weights", torch.tensor(list(weights.values()), dtype=torch.float64).log())

    @classmethod
    def from_trees(cls, trees: Data, rare: int = 0, outputs: Tags | None = None) -> "Grammar":
        """Estimate a grammar by relative frequency.

        Args:
            trees: Bracketed trees, NLTK trees, or the `Path`s of files or directories of them.
            rare: Words that occur at most this often become one terminal, which then matches any unknown word.
            outputs: As in the constructor.
        """
        if not (parsed_trees := list(_load_trees(trees))):
            raise DataError("There are no trees to learn from.")
        if len({tree.label for tree in parsed_trees}) > 1:
            parsed_trees = [tree if tree.label == "ROOT" else Tree("ROOT", [tree]) for tree in parsed_trees]
        word_counts = Counter(word for tree in parsed_trees for word in tree.leaves())
        counts = Counter(
            Production(
                left,
                tuple(
                    Terminal(UNKNOWN) if isinstance(s, Terminal) and word_counts[str(s)] <= rare else s for s in right
                ),
            )
            for tree in parsed_trees
            for left, right in tree.productions()
        )
        totals = Counter(rule.left for rule in counts.elements())
        return cls(
            (parsed_trees[0].label, {rule: count / totals[rule.left] for rule, count in counts.items()}, True), outputs
        )

    def _normalize(self, logits: Tensor) -> Tensor:
        lefts = torch.from_numpy(self._parser.lefts)
        return logits - segment_logsumexp(logits[:, None], lefts, len(self._parser.names))[lefts, 0]

    def _get_log_weights(self, rule_logits: Tensor | None) -> Tensor:
        if rule_logits is not None and (rule_logits.shape != (len(self.rules),) or rule_logits.isnan().any()):
            raise DataError(f"rule_logits must be {len(self.rules)} numbers, one for each rule.")
        return self.log_weights.cpu().double() if rule_logits is None else self._normalize(rule_logits.cpu().double())

    def _encode_sentence(self, sentence: Sentence, location: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return the terminal indices and their scores, both `(tokens, 1)`, and the tokens."""
        tokens = sentence.split() if isinstance(sentence, str) else list(sentence)
        known = self._parser.terminals
        if not tokens:
            raise DataError(f"{location} is empty.")
        self._parser.check_length(len(tokens), location)
        if None in (terminal_indices := [known.get(token, known.get(UNKNOWN)) for token in tokens]):
            word = tokens[index := terminal_indices.index(None)]
            hint = format_suggestion(word, known, _MIN_SUGGESTION_SIMILARITY)
            raise DataError(f"{location}, token {index + 1}: the grammar has no word {word!r}.{hint}")
        return np.array(terminal_indices)[:, None], np.zeros((len(tokens), 1)), tokens

    def _build_parse_error(self, sentence: Sentence, location: str) -> ContradictionError:
        terminals, scores, tokens = self._encode_sentence(sentence, location)
        index = self._parser.find_viable_prefix_length(
            self._parser.extend_weights(self._get_log_weights(None), True).numpy(), terminals, scores
        )
        if index == len(tokens):
            return ContradictionError(f"{location} has no parse: it ends too early, at token {index}, {tokens[-1]!r}.")
        return ContradictionError(f"{location} has no parse: token {index + 1}, {tokens[index]!r}, cannot stand there.")

    def _compute_log_total(self, weights: Tensor, sentence: Sentence, location: str) -> Tensor:
        terminals, scores, _ = self._encode_sentence(sentence, location)
        return compute_log_total(self._parser, weights, terminals, torch.from_numpy(scores))

    def log_prob(self, sentence: Sentence, rule_logits: Tensor | None = None) -> Tensor:
        """Return the differentiable log probability of `sentence`, summed over its parses; −inf if there is none."""
        return self._compute_log_total(
            self._parser.extend_weights(self._get_log_weights(rule_logits), False), sentence, "The sentence"
        )

    def parse(
        self,
        sentence: Sentence,
        rule_logits: Tensor | None = None,
        sample: bool = False,
        source_location: str = "The sentence",
    ) -> tuple[Tree, float]:
        """Return the most probable parse of `sentence` and its log probability.

        With `sample`, return a parse drawn from the posterior, and the log probability of the sentence.
        `source_location` names the sentence in error messages.
        """
        terminals, scores, tokens = self._encode_sentence(sentence, source_location)
        weights = self._parser.extend_weights(self._get_log_weights(rule_logits), not sample).numpy(force=True)
        tree, total = self._parser.parse(weights, terminals, scores, create_generator() if sample else None)
        if tree is None:
            raise self._build_parse_error(sentence, source_location)
        return tree.replace_leaves(tokens), total

    def spans(self, sentence: Sentence, rule_logits: Tensor | None = None) -> dict[tuple[str, int, int], float]:
        """Return the expected node count of each `(label, start, stop)`: a probability, without unary cycles."""
        weights = self._parser.extend_weights(self._get_log_weights(rule_logits), False).numpy(force=True)
        if not (span_counts := self._parser.count_spans(weights, *self._encode_sentence(sentence, "The sentence")[:2])):
            raise self._build_parse_error(sentence, "The sentence")
        return span_counts

    def sample(self, count: int = 1, rule_logits: Tensor | None = None) -> list[Tree]:
        """Return the parse trees of `count` sentences drawn from the grammar."""
        probabilities = self._normalize(self._get_log_weights(rule_logits)).exp().numpy(force=True)
        rng = create_generator()
        rule_indices = {
            name: np.flatnonzero(self._parser.lefts == index) for index, name in enumerate(self._parser.names)
        }
        bounds = {name: probabilities[rules].cumsum()[:-1] for name, rules in rule_indices.items()}
        trees = [Tree(self.start, []) for _ in range(count)]
        for tree in trees:
            nodes = [tree]
            for label, children in nodes:
                if len(nodes) > _MAX_SAMPLE_NODES:
                    raise IntractableError(
                        f"A sample grew past {_MAX_SAMPLE_NODES:,} nodes: {label} may recurse without end."
                    )
                right = self.rules[rule_indices[label][bounds[label].searchsorted(rng.random(), side="right")]].right
                children += [str(symbol) if isinstance(symbol, Terminal) else Tree(symbol, []) for symbol in right]
                nodes += [child for child in children if isinstance(child, Tree)]
        return trees

    def fit(
        self, sentences: Iterable[Sentence] | os.PathLike[str] | str, rounds: int = 20, smoothing: float = 0.0
    ) -> list[float]:
        """Re-estimate the probabilities from unparsed text, by expectation maximization.

        Args:
            sentences: A list of sentences, or a file of them.
            rounds: The number of iterations.
            smoothing: The pseudo-count that is added to each rule's expected count.

        Returns:
            The log-likelihood before each round.
        """
        if isinstance(sentences, str | os.PathLike):
            located_sentences = [(values["text"], location) for values, location in read_sentences(sentences)]
        else:
            located_sentences = [(sentence, f"Sentence {index}") for index, sentence in enumerate(sentences, 1)]
        if not located_sentences:
            raise DataError("There are no sentences to learn from.")
        log_weights = self._normalize(self._get_log_weights(None))
        history = []
        for _ in range(rounds):
            with torch.enable_grad():
                weights = self._parser.extend_weights(log_weights.requires_grad_(), False)
                flat = weights.detach().requires_grad_()
                total = 0.0
                for sentence, location in located_sentences:
                    if (value := self._compute_log_total(flat, sentence, location)) == -math.inf:
                        raise self._build_parse_error(sentence, location)
                    value.backward()
                    total += value.item()
                counts = torch.autograd.grad(weights, log_weights, flat.grad)[0].clamp_min(0) + smoothing
            history.append(total)
            # A nonterminal that no sentence uses keeps its probabilities.
            estimates = self._normalize(counts.log())
            log_weights = torch.where(estimates.isnan(), log_weights.detach(), estimates)
        self.log_weights.copy_(log_weights)
        self.weighted = True
        return history

    def forward(self, logits: Tensor, mask: Tensor | None = None, rule_logits: Tensor | None = None) -> GrammarTeacher:
        """Return the teacher for a tagger's `logits`, `(..., tokens, tags)`, on the tokens where `mask` is true."""
        if not isinstance(self.outputs, Tags):
            raise DataError("Name the logits' columns, as in Grammar(text, fk.Tags(names)).")
        return GrammarTeacher(self._parser, self._get_log_weights(rule_logits), self.outputs, logits, mask)

    def __str__(self) -> str:
        """In NLTK's notation."""
        probabilities = self.log_weights.exp().tolist()
        written = [
            f"[{np.format_float_positional(p, _PROBABILITY_DIGITS, fractional=False, trim='0')}]"
            if self.weighted
            else ""
            for p in probabilities
        ]
        return write_grammar(self.start, self.rules, written)
