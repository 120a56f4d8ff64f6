"""Rules on spans against enumeration, with each rule's meaning written in plain Python."""

import itertools
import math
import random
import re

import numpy as np
import pytest
import regex
import torch

import foreknow as fk
from foreknow.inference.query import use_torch_backend
from foreknow.logic.rules import span_automaton
from foreknow.logic.rules.phrases import PhraseMatcher
from foreknow.logic.rules.span_trackers import build_trackers
from foreknow.logic.rules.spans import SpanText
from foreknow.logic.rules.syntax import Node

TAGS = ["O", "B-A", "I-A", "B-B", "I-B"]
WORDS = [["new", "York", "12", "mg", "york"], ["12", "New", "York"], []]
KINDS = ["x", "y", "x"]


def extract_spans(tags):
    text = " ".join(tags) + " "
    matches = re.finditer(r"[BI]-(\w) (?:I-\1 )*", text)
    return [(text[: m.start()].count(" "), text[: m.end()].count(" "), m[1]) for m in matches]


def count_spans(tags, types):
    return sum(kind in types for _, _, kind in extract_spans(tags))


def get_span_texts(tags, words, span_type):
    return [" ".join(words[start:stop]) for start, stop, kind in extract_spans(tags) if kind == span_type]


def get_phrase_types(tags, words, phrase):
    """The type of the span at each occurrence of a phrase, or None."""
    size = len(phrase)
    kinds = {span[:2]: span[2] for span in extract_spans(tags)}
    return [kinds.get((n, n + size)) for n in range(len(words)) if words[n : n + size] == phrase]


def lower_words(words):
    return [word.lower() for word in words]


RULES = {
    'at most 1 of spans("A")': lambda t, w, k: count_spans(t, "A") > 1,
    'at most 0 of spans("B")': lambda t, w, k: count_spans(t, "B") > 0,
    'kind = "y" -> exactly 2 of spans("A", "B")': lambda t, w, k: k == "y" and count_spans(t, "AB") != 2,
    'at least 1 of spans("B") -> at least 2 of spans("A")': lambda t, w, k: (
        count_spans(t, "B") > 0 and count_spans(t, "A") < 2
    ),
    r'forall s in spans("B"): s matches "^\d+( mg)?$"': lambda t, w, k: sum(
        s not in ("12", "12 mg") for s in get_span_texts(t, w, "B")
    ),
    'forall s in spans("A"): lower(s) in ("new york", "york")': lambda t, w, k: sum(
        s.lower() not in ("new york", "york") for s in get_span_texts(t, w, "A")
    ),
    'forall s in phrases("places.txt"): s is "A"': lambda t, w, k: sum(
        kind != "A" for kind in get_phrase_types(t, w, ["New", "York"])
    ),
    'forall s in phrases("places.txt", ignore_case): s is "A" or s is "B"': lambda t, w, k: get_phrase_types(
        t, lower_words(w), ["new", "york"]
    ).count(None),
    r'forall s in pattern("\d+ mg"): s is not "A"': lambda t, w, k: get_phrase_types(t, w, ["12", "mg"]).count("A"),
    r'forall s in spans("A", "B"): s matches "\d" -> s is "B" and kind = "x"': lambda t, w, k: sum(
        "12" in s and (kind == "A" or k != "x") for kind in "AB" for s in get_span_texts(t, w, kind)
    ),
    'forall s in spans("B"): s matches "^(?!new).*k$" or s = "12"': lambda t, w, k: sum(
        not (s == "12" or (s[-1] == "k" and not s.startswith("new"))) for s in get_span_texts(t, w, "B")
    ),
    'forall s in spans("A"): type(s) != "York 12"': lambda t, w, k: get_span_texts(t, w, "A").count("York 12"),
    'forall i: tag[i] = "I-A" -> tag[i-1] in ("B-A", "I-A")': lambda t, w, k: sum(
        b == "I-A" and a[-1] != "A" for a, b in zip(["O", *t], t)
    ),
    'forall i: tag[i] = "B-B" -> tag[i+2] != "B-B"': lambda t, w, k: sum(a == b == "B-B" for a, b in zip(t, t[2:])),
    'forall i: word[i] = "mg" -> tag[i] != "B-A"': lambda t, w, k: sum(pair == ("mg", "B-A") for pair in zip(w, t)),
}


@pytest.fixture(autouse=True)
def write_phrase_list(tmp_path, monkeypatch):
    (tmp_path / "places.txt").write_text("New York\nNew Jersey\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(24))
def test_agreement_with_enumeration(seed, device):
    rng = np.random.default_rng(seed)
    chosen = list(dict.fromkeys([list(RULES)[seed % 12], *rng.choice(list(RULES), 3)]))
    hard = [
        (seed >= 12 and index == 0) or (text.startswith("forall i") and rng.random() < 0.5)
        for index, text in enumerate(chosen)
    ]
    rules = (
        fk.Rules("\n".join("?: " * (not h) + text for text, h in zip(chosen, hard)), fk.Tags(TAGS)).double().to(device)
    )
    rules.set_confidences(rng.uniform(0.3, 3, hard.count(False)).tolist())
    logits = (torch.randn(3, 5, 5, dtype=torch.float64) * (1e4 if seed % 5 == 4 else 2)).to(device).requires_grad_()
    mask = torch.arange(5) < torch.tensor(list(map(len, WORDS)))[:, None]
    q = rules(logits, mask, {"word": WORDS, "kind": KINDS})
    totals = []
    weights = rules.get_confidence_tensor(device)[0]
    for row, (words, kind) in enumerate(zip(WORDS, KINDS)):
        ys = list(itertools.product(range(5), repeat=len(words)))
        violations = logits.new_tensor(
            [[RULES[text]([TAGS[t] for t in y], words, kind) for text in chosen] for y in ys]
        )
        chosen_tags = torch.nn.functional.one_hot(torch.tensor(ys, dtype=torch.long, device=device), 5).double()
        scores = (chosen_tags * logits[row, : len(words)].log_softmax(-1)).sum((1, 2)) - violations @ weights
        scores = scores.masked_fill(violations[:, hard].any(1), -math.inf)
        totals.append(scores.logsumexp(0))
        assert tuple(q.mode[row, : len(words)].tolist()) == ys[scores.argmax()]
        assert scores[ys.index(tuple(q.sample()[row, : len(words)].tolist()))] > totals[-1] - 20
        torch.testing.assert_close(q.marginals[row, : len(words)], torch.tensordot(scores.softmax(0), chosen_tags, 1))
        torch.testing.assert_close(q.log_prob(q.mode)[row], scores.max() - totals[-1])
        mode = ys[scores.argmax()]
        for start, stop, kind in extract_spans([TAGS[tag] for tag in mode]):
            has_span = [y[start:stop] == mode[start:stop] and y[stop:][:1] != (TAGS.index(f"I-{kind}"),) for y in ys]
            expected = scores.softmax(0)[has_span].sum().item()
            assert q.compute_span_probabilities()[row, start] == pytest.approx(expected)
    torch.testing.assert_close(q.log_partition, torch.stack(totals))
    parameters = [logits, *rules.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(total.sum(), parameters) for total in (q.log_partition, torch.stack(totals)))
    )


def test_long_document_agrees_with_the_torch_backend():
    rules = fk.Rules('exactly 1 of spans("A")\n2: at most 2 of spans("B")', fk.Tags(TAGS))
    logits = 3 * torch.randn(1, 150, 5, dtype=torch.float64)
    fast = rules(logits)
    with use_torch_backend():
        slow = rules(logits)
    assert fast.mode.equal(slow.mode) and count_spans([TAGS[tag] for tag in fast.mode[0]], "A") == 1
    torch.testing.assert_close((fast.marginals, fast.log_partition), (slow.marginals, slow.log_partition))


UUID = "3f2b8c1e-9d4a-4b7c-8e1f-2a6d5c9b0e7f"
UUID_PATTERN = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


@pytest.mark.parametrize(
    "text",
    [
        f'forall s in pattern("{UUID_PATTERN}"): s is "A"',
        f'50: forall s in pattern("{UUID_PATTERN}"): s is "A"',
        'forall s in phrases("ids.txt"): s is "A"',
        f'exactly 1 of spans("A")\nforall s in spans("A"): s matches "^{UUID_PATTERN}$"',
        'exactly 1 of spans("A")\nforall s in spans("A"): s in file("ids.txt")',
        'exactly 1 of spans("A")\nforall s in spans("A"): s = key',
    ],
)
def test_rules_hold_on_a_span_of_36_tokens(text, tmp_path):
    words = ["see", *UUID, "now"]
    (tmp_path / "ids.txt").write_text(" ".join(UUID) if "phrases" in text else UUID)
    inputs = {"word": words, "space": [" ", *[""] * 35, " ", ""], "key": UUID}
    mode = fk.Rules(text, fk.Tags(TAGS))(torch.tensor([1.0, 0, 0, 0, 0]).expand(38, 5), inputs=inputs).mode
    assert extract_spans([TAGS[tag] for tag in mode]) == [(1, 37, "A")]


@pytest.mark.parametrize("pattern", ["a", "^[a-z]", r"\ba$", "^(a|b)"])
def test_a_span_of_thousands_of_tokens_satisfies_a_rule_on_its_text(pattern):
    rules = fk.Rules(f'forall s in spans("A"): s matches "{pattern}"', fk.Tags(TAGS))
    mode = rules(torch.tensor([0, 0, 9.0, 0, 0]).expand(2000, 5), inputs={"word": ["a"] * 2000}).mode
    assert mode.tolist() == [2] * 2000


def test_a_quadratic_pattern_on_a_long_text_is_refused(monkeypatch):
    monkeypatch.setattr(span_automaton, "MAX_EXTRA_CANDIDATES", 100)
    rules = fk.Rules('forall s in spans("A"): s matches "^(?!b)a"', fk.Tags(TAGS))
    with pytest.raises(fk.ForeknowError, match="300 tokens.*candidate spans"):
        rules(torch.zeros(300, 5), inputs={"word": ["a"] * 300})


def draw_pattern(rng, depth=2):
    atoms = ["a", "b", "1", " ", ".", r"\d", r"\w", "[ab$]", "[^a]", r"\s", "ab", "A", r"\p{Ll}"]
    assertions = ["^", "$", "^", "$", r"\b", r"\B", r"\Z", "(?!a)", "(?<=b)", "(?=1)"]
    parts = []
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.25:
            parts.append(rng.choice(assertions))
        else:
            is_group = depth and rng.random() < 0.25
            atom = f"({draw_pattern(rng, depth - 1)}|{draw_pattern(rng, depth - 1)})" if is_group else rng.choice(atoms)
            parts.append(atom + rng.choice(["", "", "", "*", "+", "?", "{2}", "+?", "{1,3}", "*?"]))
    return "".join(parts)


def test_trackers_agree_with_a_search_of_every_span(trials=400):
    rng = random.Random(0)
    for _ in range(trials):
        pattern = regex.compile(rng.choice(["", "", "", "(?i)", "(?m)"]) + draw_pattern(rng))
        words = rng.choices(["a", "b", "1", "ab", "A", "$", "ba1", "a\n"], k=8)
        text = SpanText.from_words(words, [rng.random() < 0.5 for _ in words])
        (tracker,) = build_trackers(Node("matches", (Node("span"),), pattern), text, None, 0)
        for start in range(len(words)):
            state = tracker.open_span(start)
            for stop in range(start + 1, len(words) + 1):
                state, outcome = tracker.extend_span(state, stop)
                assert outcome == bool(pattern.search(text.get_substring(start, stop))), (
                    pattern,
                    text.get_substring(start, stop),
                )


@pytest.mark.parametrize("text", ["", 'tag[0] = "O" -> tag[-1] = "O"'])
def test_span_probabilities_of_independent_tags_are_products(text):
    logits = 2 * torch.randn(1, 150, 5, dtype=torch.float64)
    logits[0, [0, -1], 0] = 100
    logits = logits[:, [*range(7), -1]] if text else logits
    q = fk.Rules(text, fk.Tags(TAGS))(logits)
    probabilities = logits[0].softmax(-1)
    expected = np.zeros(logits.shape[:2])
    for start, stop, kind in extract_spans([TAGS[tag] for tag in q.mode[0]]):
        ending = 1 - probabilities[stop, TAGS.index(f"I-{kind}")]
        expected[0, start:stop] = probabilities[start:stop].amax(1).prod() * ending
    assert expected.any()
    np.testing.assert_allclose(q.compute_span_probabilities(), expected)


def test_explanations_name_the_rule():
    rules = fk.Rules('at most 1 of spans("A")\nforall s in phrases("places.txt"): s is "B"', fk.Tags(TAGS))
    logits = 5 * torch.eye(5)[[1, 2, 0, 1, 0, 0, 0]]
    (changes,) = rules(logits, inputs={"word": ["a", "b", "c", "d", "e", "New", "York"]}).explain()
    assert {change.position: [rule.line for rule in change.rules] for change in changes}[5] == [2]
    assert changes[0].rules[0].line == 1


def test_phrases_match_under_any_tokenization():
    phrases = PhraseMatcher(["U.S. Steel", "Café", "New York", "New York Times", "a part"], ignore_case=True)
    words = ["u", ".", "S.", "steel", "CAFE\u0301", "apart", "New", "York", "Times", "New", "York", "New"]
    assert list(phrases.find_matches(words)) == [(0, 4), (4, 5), (6, 9), (9, 11)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('at most 1 of spans("AA")', "column 20: 'AA' is not a type.*Did you mean 'A'"),
        ('forall s in phrase("places.txt"): s is "A"', "Did you mean 'phrases'"),
        ('forall s in phrases("absent.txt"): s is "A"', "absent.txt"),
        ('forall s in spans("A"): tag[0] = "O"', "no positions or other outputs"),
        ('kind is "A"', "Else write '='"),
        ('at most 1 of spans("A")\nat least 2 of spans("A")', "contradict"),
        ('exactly 300 of spans("A")\nexactly 300 of spans("B")', "too many cases"),
    ],
)
def test_invalid_span_rules_raise(text, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.Rules(text, fk.Tags(TAGS))
