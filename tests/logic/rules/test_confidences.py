import pytest
import torch

import foreknow as fk
from foreknow.logic.rules.confidences import build_confidence_entry

LABELS = fk.Labels(["a", "b", "c", "d"])
TAGS = fk.Tags(["O", "B-X", "I-X"])


def fit_planted_confidences(template, planted, outputs, logits, **context):
    y = fk.Rules(template.format(*planted), outputs)(logits, **context).sample()
    rules = fk.Rules(template.format(*"?" * len(planted)), outputs)
    results = fk.fit_confidences(rules, [(rules(logits, **context), y)])
    assert [c.value for c in results] == pytest.approx(
        [rules.confidences[index] for index in rules.learned_indices], abs=1e-5
    )
    return results


def test_planted_confidences_are_recovered_within_ten_percent():
    template = "{}: a -> b\n{}: c and chance -> not d\n{}: at most 1 of (a, c, d)\nb or d"
    planted = [2.0, 1.5, 0.8]
    results = fit_planted_confidences(
        template, planted, LABELS, torch.randn(30_000, 4), inputs={"chance": torch.randint(11, (30_000,)) / 10}
    )
    assert [c.value for c in results] == pytest.approx(planted, rel=0.1)


def test_planted_confidences_of_a_chain_are_recovered():
    template = '{}: forall i: tag[i] = "B-X" -> tag[i+1] = "I-X"\n{}: forall i: word[i] = 1 -> tag[i] = "O"'
    results = fit_planted_confidences(
        template, [0.7, 3.0], TAGS, torch.randn(2000, 10, 3), inputs={"word": torch.randint(3, (2000, 10))}
    )
    assert [c.value for c in results] == pytest.approx([0.7, 3.0], rel=0.1)


def test_contradicted_and_uninformative_rules_get_zero_and_distinct_verdicts():
    logits = torch.randn(3000, 4)
    y = fk.Rules("2: a -> b\n2: c", LABELS)(logits).sample()
    rules = fk.Rules("?: a -> b\n?: not c\n?: d or not d", LABELS)
    results = fk.fit_confidences(rules, [(rules(logits), y)])
    assert [c.verdict for c in results] == ["supported", "contradicted", "no evidence"]
    assert rules.confidences[1:] == [0, 0]


def test_confidence_of_a_never_violated_rule_is_finite():
    logits = torch.randn(500, 4)
    rules = fk.Rules("?: a -> b", LABELS)
    (results,) = fk.fit_confidences(rules, [(rules(logits), fk.Rules("a -> b", LABELS)(logits).sample())])
    assert 3 < results.value < 10


def test_confidences_are_parameters_that_gradient_descent_keeps_at_least_zero():
    rules = fk.Rules("?: a\n?: b\n2: c", LABELS)
    logits = torch.zeros(4)
    optimizer = torch.optim.Adam(rules.parameters(), 0.3)
    for _ in range(60):
        optimizer.zero_grad()
        fk.teacher_loss(rules(logits), torch.tensor([1, 0, 1, 1])).backward()
        optimizer.step()
    up, down, fixed = rules.confidences
    assert up > 3 and 0 <= down < 0.05 and fixed == 2
    restored = fk.Rules("?: a\n?: b\n2: c", LABELS)
    restored.load_state_dict(rules.state_dict())
    assert restored.confidences == rules.confidences


@pytest.mark.parametrize(
    ("confidence", "statistics", "verdict"),
    [
        (2.0, {}, "supported"),
        (2.0, {"evidence": 3.0, "applies": 10, "holds": 5}, "supported"),
        (2.0, {"applies": 10, "holds": 4}, "mostly broken"),
        (2.0, {"evidence": 0.0}, "no evidence"),
        (0.005, {"applies": 10, "holds": 0}, "no evidence"),
        (-1.0, {}, "contradicted"),
    ],
)
def test_report_entry_has_the_verdict_and_only_known_statistics(confidence, statistics, verdict):
    (rule,) = fk.Rules("?: a", LABELS).rules
    expected = {"line": 1, "text": "?: a", "confidence": confidence, "verdict": verdict, **statistics}
    assert build_confidence_entry(rule, confidence, **statistics) == expected
