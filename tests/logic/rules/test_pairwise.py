import itertools
import math

import torch

import foreknow as fk

TAGS = fk.Tags(["O", "B-X", "I-X"])
BIO = 'forall i: tag[i] = "I-X" -> tag[i-1] in ("B-X", "I-X")\n'
SAME_TYPE_RULE = (
    '?: forall i, j in document: word[i] = word[j] and word[i] matches "^[A-Z]" -> type(tag[i]) = type(tag[j])'
)
ASYMMETRIC_RULE = (
    '0.7: forall i, j in document: word[i] = word[j] and word[i-1] = "in" -> tag[i] = "O" or tag[j] = "B-X"'
)


def test_acyclic_pairs_match_enumeration(device):
    words = [["Ann", "in", "Oslo"], ["Oslo", "Bob", "in"], ["Bob"]]
    rules = fk.Rules(f"{BIO}{SAME_TYPE_RULE}\n{ASYMMETRIC_RULE}", TAGS).double().to(device)
    logits = torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 0, 0]]).bool()
    q = rules(logits.to(device), mask, {"word": words, "document": [1, 1, 1]})
    y = torch.tensor(list(itertools.product(range(3), repeat=7)))
    before = torch.cat([y[:, :1] * 0, y[:, :-1]], dim=1) * torch.tensor([0, 1, 1, 0, 1, 1, 0])
    scores = logits[mask].log_softmax(-1)[range(7), y].sum(1).masked_fill(((y == 2) & (before == 0)).any(1), -math.inf)
    differing = sum(((y[:, i] == 0) != (y[:, j] == 0)).double() for i, j in ((2, 3), (4, 6)))
    scores = (
        scores
        - 2 * rules.get_confidence_tensor(torch.device("cpu"))[0, 1] * differing
        - 0.7 * ((y[:, 2] != 0) & (y[:, 3] != 1)).double()
    )
    marginals = torch.tensordot(scores.softmax(0), torch.nn.functional.one_hot(y).double(), 1)
    assert q.approximate
    torch.testing.assert_close(q.marginals.cpu()[mask], marginals)
    torch.testing.assert_close(q.log_partition.sum().cpu(), scores.logsumexp(0))
    leaves = (logits, rules.raw_confidences)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, leaves, retain_graph=True) for v in (q.log_partition.sum(), scores.logsumexp(0)))
    )


def test_rule_changes_the_uncertain_mention_within_its_document_only():
    rules = fk.Rules(BIO + SAME_TYPE_RULE, TAGS)
    logits = torch.tensor([[[0.0, 5, 0]], [[0.5, 0, -5]], [[0.5, 0, -5]]])
    q = rules(logits, inputs={"word": [["Ann"]] * 3, "document": ["a", "a", "b"]})
    assert q.mode.tolist() == [[1], [1], [0]]
    assert [[change.rules[0].line for change in changes] for changes in q.explain()] == [[], [2], []]
    assert not rules(logits, inputs={"word": [["Ann"]] * 3}).approximate


def test_hard_rules_hold_under_many_loops():
    rules = fk.Rules(BIO + SAME_TYPE_RULE.replace("?", "5"), TAGS)
    words = [["A", "B", "A", "C", "B", "A"]] * 30
    q = rules(3 * torch.randn(30, 6, 3), inputs={"word": words, "document": [0] * 30})
    for tags in (q.mode, q.sample(20).flatten(0, 1)):
        assert not (tags[:, 0] == 2).any() and not ((tags[:, 1:] == 2) & (tags[:, :-1] == 0)).any()
