"""Markov logic (Richardson and Domingos 2006) as an `nn.Module`."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from foreknow.data.options import Names
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_suggestion
from foreknow.inference.posterior import Approximate
from foreknow.io.atoms import read_atoms, strip_comments
from foreknow.io.text import get_suffix
from foreknow.logic.relational import learning
from foreknow.logic.relational.checker import read_theory
from foreknow.logic.relational.evidence import KnownAtoms, RelationalEvidence, gather
from foreknow.logic.relational.ground_model import Grounding
from foreknow.logic.relational.teacher import (
    PredicateTensors,
    WorldTeacher,
)
from foreknow.logic.relational.theory import Theory
from foreknow.logic.rules.syntax import RuleSource
from foreknow.logic.weight_learning import maximize_objective

__all__ = ["Grounding", "MarkovLogic", "split_names"]

_MIN_RAW_WEIGHT = -1000
"""The softplus of this is exactly 0."""
Entities = Mapping[str, Collection[str]] | None
_ALCHEMY_SYNTAX = re.compile(
    r"^\s*(\*|[-+.\d]+(e[-+]?\d+)?\s+[^\s:])|\^|\sv\s|=\s*\{|\)\.\s*$|!\s*\w*[(),]", re.MULTILINE
)


def split_names(names: Names) -> list[str]:
    parts = re.split(r"[,\s]+", names) if isinstance(names, str) else names
    return list(dict.fromkeys(filter(None, parts)))


class MarkovLogic(nn.Module):
    """First-order rules: q(world) ∝ p(world) · [hard rules hold] · exp(−Σ λ · violated instances of a rule).

    The weights of `?:` rules are the module's parameters, as are all soft weights in Alchemy's syntax.

    Args:
        text: Rules in foreknow's language or Alchemy's, or the `Path` of a file of them.

    Example:
        >>> import foreknow as fk
        >>> model = fk.MarkovLogic("1.5: forall x, y: friends(x, y) and smokes(x) -> smokes(y)")
        >>> q = model(["friends(Anna, Bob)", "smokes(Anna)"], "smokes")
        >>> round(q.probabilities()["smokes(Bob)"], 3)
        0.818
    """

    def __init__(self, text: str | os.PathLike[str] | RuleSource | Theory) -> None:
        super().__init__()
        if not isinstance(text, Theory):
            source = RuleSource.from_text(text)
            uncommented = re.sub(r'"[^"\n]*"|#.*', "", strip_comments(source.text))
            is_alchemy = not re.search(r":|->", uncommented) and (
                _ALCHEMY_SYNTAX.search(uncommented) or "//" in source.text
            )
            text = read_theory(source, get_suffix(source.name) == ".mln" or bool(is_alchemy))
        self.theory = text
        rules = text.rules
        self.learned = [
            index for index, r in enumerate(rules) if not r.is_hard and (text.alchemy or r.confidence is None)
        ]
        self._stated_weights = torch.tensor(
            [0 if rule.is_hard else rule.confidence or 0 for rule in rules], dtype=torch.float64
        )
        self.raw_weights = nn.Parameter(torch.zeros(len(self.learned), dtype=torch.float64))
        self.set_weights([rules[index].confidence or float(not text.alchemy) for index in self.learned])

    @property
    def weights(self) -> Tensor:
        """The differentiable weights, `(rules,)`. That of a hard rule is 0."""
        raw = self.raw_weights.cpu().double()
        learned_indices = torch.tensor(self.learned, dtype=torch.long)
        return self._stated_weights.index_copy(
            0, learned_indices, raw if self.theory.alchemy else nn.functional.softplus(raw)
        )

    @torch.no_grad()
    def set_weights(self, values: Iterable[float]) -> None:
        """Set the learned weights, in the order of their rules."""
        weights = torch.tensor(list(values), dtype=torch.float64)
        raw = weights if self.theory.alchemy else (weights + (-weights).expm1().neg().log()).clamp_min(_MIN_RAW_WEIGHT)
        self.raw_weights.copy_(raw)

    def compute_costs(self, weights: Tensor) -> Tensor:
        """Return the log weight of a violated instance of each formula, from the rules' `weights`."""
        formulas = self.theory.formulas
        return -weights[[formula.rule for formula in formulas]] * weights.new_tensor(
            [f.weight_fraction for f in formulas]
        )

    def resolve_predicates(self, names: Names) -> list[str]:
        """Return the declared spelling of each of `names`, which are matched case-insensitively."""
        known = self.theory.predicates
        names_by_casefold = {name.casefold(): name for name in known}
        matched = [
            name if name in known else names_by_casefold.get(name.casefold(), name) for name in split_names(names)
        ]
        if unknown_names := [name for name in matched if name not in known]:
            hint = format_suggestion(unknown_names[0], known)
            raise DataError(f"{self.theory.source.name} has no predicate {unknown_names[0]!r}.{hint}")
        return matched

    def _find_closed_predicates(self, evidence: RelationalEvidence, unknown: Collection[str]) -> list[str]:
        """Return the predicates whose unlisted atoms are false: those marked `*`, or else those with facts."""
        predicates = self.theory.predicates
        marked = [name for name, predicate in predicates.items() if predicate.closed]
        candidates = marked or [name for name, known in evidence.known.items() if len(known.rows)]
        return [name for name in candidates if name not in unknown and predicates[name].result is None]

    def ground(
        self, facts: Data, query: Names, open: Names = (), closed: Names = (), entities: Entities = None
    ) -> Grounding:
        """Instantiate the rules on `facts`.

        Args:
            facts: A file, a list of atoms such as "friends(Anna, Bob)" or "!smokes(Bob)", or a dict of rows.
            query: The predicates to give results for, and to take logits for.
            open: Further predicates whose unlisted atoms are unknown.
            closed: Further predicates whose unlisted atoms are false.
            entities: For some types, all their entities, in the order of the logits' axes.

        Returns:
            A function from logits to a teacher, which compiles only once.
        """
        evidence = gather(self.theory, read_atoms(facts), entities)
        query_names = self.resolve_predicates(query)
        closed_names = {
            *self._find_closed_predicates(evidence, [*query_names, *self.resolve_predicates(open)]),
            *self.resolve_predicates(closed),
        }
        return Grounding(self, evidence, query_names, closed_names)

    def forward(
        self,
        facts: Data,
        query: Names,
        logits: PredicateTensors = None,
        approximate: Approximate = None,
        *,
        open: Names = (),
        closed: Names = (),
        entities: Entities = None,
    ) -> WorldTeacher:
        """Ground the rules as `ground` does, and return the teacher.

        Args:
            logits: For each query predicate, a tensor with one axis for each argument. One predicate needs no dict.
            approximate: "sampling" (or True) or "propagation". By default inference is exact.
        """
        return self.ground(facts, query, open, closed, entities)(logits, approximate)

    def fit(
        self,
        worlds: Sequence[Data],
        query: Names,
        logits: Sequence[PredicateTensors] | None = None,
        method: str = "exact",
        deviation: float = 2.0,
        closed: Names = (),
        entities: Sequence[Entities] | None = None,
    ) -> "MarkovLogic":
        """Learn the weights that predict the `query` predicates from the others, and return the model.

        Args:
            worlds: Sets of facts, each of which lists every true atom of the query predicates.
            query: The predicates to predict.
            logits: For each world, as in `forward`.
            method: "exact" for the likelihood, "propagation" for its Bethe estimate, or "pseudo" for the
                pseudo-likelihood.
            deviation: The standard deviation of the Gaussian prior on each weight.
            closed: As in `ground`.
            entities: For each world, as in `ground`.
        """
        if isinstance(worlds, str | os.PathLike | Mapping) or not worlds:
            raise DataError("`worlds` must be a nonempty list of sets of facts, even if there is only one.")
        query_names = self.resolve_predicates(query)
        examples = []
        for index, facts in enumerate(worlds):
            evidence = gather(self.theory, read_atoms(facts), (entities and entities[index]) or None)
            hidden = {
                name: KnownAtoms(known.rows[:0], known.values[:0])
                for name, known in evidence.known.items()
                if name in query_names
            }
            closed_names = {*self._find_closed_predicates(evidence, query_names), *self.resolve_predicates(closed)}
            grounding = Grounding(self, evidence._replace(known=evidence.known | hidden), query_names, closed_names)
            examples.append(learning.TrainingWorld(grounding, evidence, logits[index] if logits else None, method))
        self._fit_weights(examples, deviation)
        return self

    def _fit_weights(self, worlds: Sequence[learning.TrainingWorld], deviation: float) -> None:
        if not self.learned:
            raise DataError("No rule has a weight to learn. Begin one with '?:'.")
        current_weights = self.weights.detach()
        learned_indices = torch.tensor(self.learned)

        def compute_log_posterior(learned_weights: Tensor) -> Tensor:
            weights = current_weights.index_copy(0, learned_indices, learned_weights)
            log_prior = -(learned_weights / deviation).square().sum() / 2
            return sum((world.log_likelihood(weights) for world in worlds), log_prior)

        start = current_weights.new_zeros(len(self.learned))
        minimum = None if self.theory.alchemy else 0
        self.set_weights(maximize_objective(compute_log_posterior, start, minimum).tolist())

    def extra_repr(self) -> str:
        rows = zip(self.theory.rules, self.weights.tolist())
        return "\n".join(f"{'hard' if rule.is_hard else f'{weight:.3f}':>7}  {rule}" for rule, weight in rows)
