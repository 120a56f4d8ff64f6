"""Random rules with their meaning as plain Python, and inference by enumeration. Shares no code with src/."""

import itertools
import math
import operator
from dataclasses import dataclass

import torch

import foreknow as fk

RELATIONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass
class OracleRule:
    text: str
    truth: object
    """(y, x, positions) -> truth."""
    confidence: float = math.inf
    arity: int = 0

    def compute_violation(self, y, x):
        input_names = [name for name in x if f" {name} " in self.text]
        if any(x[name] is None for name in input_names):
            return 0
        instances = itertools.product(range(len(y.get("tag", ()))), repeat=self.arity)
        return sum(1 - self.truth(y, x, positions) for positions in instances)


def draw_formula(rng, draw_atom, depth, is_soft):
    """Text and meaning of a random formula; `draw_atom(rng, is_soft)` draws a leaf."""
    if depth == 0 or rng.random() < 0.2:
        return draw_atom(rng, is_soft)
    kind = rng.choice(["not", "and", "or", "or", "->", "->", "<->", "count"])
    if kind == "count":
        parts = [draw_formula(rng, draw_atom, depth - 1, False) for _ in range(rng.randint(1, 4))]
        word, relation = rng.choice([("exactly", "="), ("at most", "<="), ("at least", ">=")])
        bound = rng.randint(0, len(parts))
        text = f"({word} {bound} of ({', '.join(text for text, _ in parts)}))"
        return text, lambda *a: float(RELATIONS[relation](sum(left_truth(*a) for _, left_truth in parts), bound))
    (left, left_truth), (right, right_truth) = (draw_formula(rng, draw_atom, depth - 1, is_soft) for _ in range(2))
    if kind == "not":
        return f"(not {left})", lambda *a: 1 - left_truth(*a)
    combine = {
        "and": lambda a, b: max(a + b - 1, 0),
        "or": lambda a, b: min(a + b, 1),
        "->": lambda a, b: min(1 - a + b, 1),
        "<->": lambda a, b: 1 - abs(a - b),
    }[kind]
    return f"({left} {kind} {right})", lambda *a: combine(left_truth(*a), right_truth(*a))


def draw_rules(rng, atoms, count):
    """`atoms` maps a number of `forall` variables to the function that draws a leaf."""
    rules = []
    while len(rules) < count:
        arity = rng.choice(list(atoms))
        is_soft = rng.random() < 0.5
        text, truth = draw_formula(rng, atoms[arity], 2, is_soft)
        if arity and not any(f"[{name}" in text for name in "ij"):
            continue
        confidence = round(rng.uniform(0.1, 3), 2) if is_soft else math.inf
        quantifier = f"forall {', '.join('ij'[:arity])}: " if arity else ""
        rules.append(OracleRule(f"{confidence}: " * is_soft + quantifier + text, truth, confidence, arity))
    return rules


def enumerate_worlds(outputs, length):
    def enumerate_values(output):
        if isinstance(output, fk.Labels):
            return list(itertools.product((0, 1), repeat=len(output)))
        if isinstance(output, fk.Tags):
            return list(itertools.product(range(len(output)), repeat=length))
        return range(len(output))

    return [dict(zip(outputs, world)) for world in itertools.product(*map(enumerate_values, outputs.values()))]


def enumerate_example(outputs, rules, logits, x):
    """Every world of one example, its indicators, and its log weight with gradients."""
    worlds = enumerate_worlds(outputs, len(logits["tag"]) if "tag" in logits else 0)
    violations = [[rule.compute_violation(y, x) for rule in rules] for y in worlds]
    penalties = [sum(rule.confidence * v for rule, v in zip(rules, row) if v > 1e-12) for row in violations]
    scores = -torch.tensor(penalties, dtype=torch.float64)
    indicators = {}
    for key, output in outputs.items():
        values = torch.tensor([y[key] for y in worlds], dtype=torch.long)
        output_logits = logits[key].double()
        if isinstance(output, fk.Labels):
            indicators[key] = values.double()
            scores = scores + torch.nn.functional.logsigmoid(
                torch.where(values == 1, output_logits, -output_logits)
            ).sum(1)
        else:
            indicators[key] = torch.nn.functional.one_hot(values, len(output)).double()
            log_probs = torch.where(indicators[key] == 1, output_logits.log_softmax(-1), 0)
            scores = scores + log_probs.flatten(1).sum(1)
    return worlds, indicators, scores
