import functools
import itertools
import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import foreknow as fk

TEXT = """
S -> NP VP [0.9] | VP [0.1]   # A comment.
NP -> 'she' [0.3] | 'fish' [0.3] | 'forks' [0.2] | NP PP [0.2]
VP -> V NP [0.5] | VP PP [0.2] | V [0.2] | V NP 'with' NP [0.1]
PP -> 'with' NP [1.0]
V -> 'eats' [0.6] | "fish" [0.4]
"""
SENTENCES = ["she eats fish with forks", "fish fish", "fish", "fish fish fish with fish with forks"]
NESTED = "S -> 'open' S 'close' [0.3] | S S [0.2] | 'x' [0.4] | T [0.1]\nT -> 'x' [0.5] | 'open' 'close' [0.5]"
TAGS = fk.Tags(["x", "open", "other", "close"])


def enumerate_parses(grammar, words):
    """The probability and the labelled spans of every parse."""
    rules = list(zip(grammar.rules, grammar.log_weights.exp().tolist()))

    @functools.cache
    def expand(symbols, start, stop):
        if symbols[1:]:
            splits = range(start + 1, stop)
            return [
                (p * q, a + b)
                for m in splits
                for p, a in expand(symbols[:1], start, m)
                for q, b in expand(symbols[1:], m, stop)
            ]
        if type(symbols[0]) is not str:
            return [(1.0, ())] * (list(words[start:stop]) == [str(symbols[0])])
        expansions = [(right, p) for (left, right), p in rules if left == symbols[0]]
        return [
            (p * q, ((*symbols, start, stop), *spans))
            for right, p in expansions
            for q, spans in expand(right, start, stop)
        ]

    return expand((grammar.start,), 0, len(words))


@pytest.mark.parametrize("sentence", SENTENCES)
def test_enumeration_agrees(sentence):
    grammar = fk.Grammar(TEXT)
    parse_list = enumerate_parses(grammar, sentence.split())
    spans = Counter()
    total = sum(p for p, _ in parse_list)
    for p, parse_spans in parse_list:
        spans.update(dict.fromkeys(parse_spans, p / total))
    tree, best = grammar.parse(sentence)
    assert grammar.log_prob(sentence).item() == pytest.approx(math.log(total), abs=1e-9)
    assert best == pytest.approx(math.log(max(parse_list)[0])) and tree.leaves() == sentence.split()
    assert sum(grammar.log_weights[grammar.rules.index(rule)] for rule in tree.productions()) == pytest.approx(best)
    assert grammar.spans(sentence) == pytest.approx(dict(spans))


def test_nltk_agrees():
    nltk = pytest.importorskip("nltk")
    trees = [nltk.Tree.fromstring(str(tree)) for tree in fk.Grammar(TEXT).sample(200)]
    grammar = fk.Grammar.from_trees(trees)
    nltk_grammar = nltk.induce_pcfg(nltk.Nonterminal("S"), [p for t in trees for p in t.productions()])
    for peer in (nltk_grammar, nltk.PCFG.fromstring(str(grammar))):
        best = next(nltk.ViterbiParser(peer).parse(SENTENCES[0].split()))
        tree, log = grammar.parse(SENTENCES[0])
        assert nltk.Tree.fromstring(str(tree)) == nltk.Tree.convert(best) and log == pytest.approx(
            math.log(best.prob())
        )


def test_unary_cycles_are_summed_and_have_gradients():
    grammar = fk.Grammar("S -> A [0.5] | 'a' [0.5]\nA -> S [0.5] | 'b' [0.25] | S A [0.25]")
    assert grammar.log_prob("a").exp() == pytest.approx(0.5 / 0.75) and str(grammar.parse("b")[0]) == "(S (A b))"
    logits = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: grammar.log_prob("a b b", values), logits)


def test_samples_follow_the_probabilities():
    grammar = fk.Grammar(TEXT)
    seen = Counter(" ".join(tree.leaves()) for tree in grammar.sample(4000))
    assert all(
        seen[s] / 4000 == pytest.approx(grammar.log_prob(s).exp().item(), abs=0.01) for s, _ in seen.most_common(5)
    )
    drawn = Counter(str(grammar.parse(SENTENCES[0], sample=True)[0]) for _ in range(500))
    probabilities = sorted(p for p, _ in enumerate_parses(grammar, SENTENCES[0].split()))
    assert [count / 500 for count in sorted(drawn.values())] == pytest.approx(
        [p / sum(probabilities) for p in probabilities], abs=0.06
    )


def test_raw_text_recovers_probabilities():
    grammar = fk.Grammar("S -> 'a' S | B | Unused\nB -> 'b'\nUnused -> 'c' | 'd'")
    history = grammar.fit(["a a b", "b", "a a a a b"], rounds=3)
    assert (
        grammar.log_weights.exp().tolist() == pytest.approx([2 / 3, 1 / 3, 0, 1, 0.5, 0.5]) and history[0] < history[1]
    )


@pytest.mark.parametrize("scale", [1, 1e4])
def test_teacher_matches_enumeration(scale):
    grammar = fk.Grammar(NESTED, TAGS)
    logits = (scale * torch.randn(2, 5, 4, dtype=torch.float64)).requires_grad_()
    mask = torch.tensor([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]).bool()
    q = grammar(logits, mask)
    for row, row_mask in enumerate(mask):
        log_probs = logits[row, row_mask].log_softmax(1)
        ys = torch.tensor(list(itertools.product(range(4), repeat=len(log_probs))))
        parse_list = [[p for p, _ in enumerate_parses(grammar, [TAGS.names[t] for t in y])] or [0] for y in ys.tolist()]
        log_weights, best = (
            log_probs[range(len(log_probs)), ys].sum(1)
            + torch.tensor(list(map(f, parse_list)), dtype=torch.float64).log()
            for f in (sum, max)
        )
        torch.testing.assert_close(q.log_partition[row], log_weights.logsumexp(0))
        torch.testing.assert_close(
            q.marginals[row, row_mask], torch.einsum("y,ytk->tk", log_weights.softmax(0), torch.eye(4).double()[ys])
        )
        torch.testing.assert_close(
            *(
                torch.autograd.grad(v, logits, retain_graph=True)
                for v in (q.log_partition[row], log_weights.logsumexp(0))
            )
        )
        assert q.mode[row, row_mask].tolist() == ys[best.argmax()].tolist()
        torch.testing.assert_close(q.log_prob(q.mode)[row], log_weights.log_softmax(0)[best.argmax()])
    assert q.log_prob(q.sample(2)[1]).isfinite().all() and fk.teacher_loss(q, q.mode).isfinite()


@pytest.mark.parametrize(
    ("text", "sentence", "message"),
    [
        (TEXT.replace("[0.6]", "[0.5]"), "fish", "line 6, column 1: the probabilities of V sum to 0.9"),
        (TEXT.replace("-> NP VP", "-> NP VPP"), "fish", "line 2, column 9: no rule expands VPP"),
        (TEXT, "she eats fihs", "token 3: the grammar has no word 'fihs'. Did you mean 'fish'"),
        (TEXT, "she eats with with forks", "token 4, 'with', cannot stand there"),
        (TEXT, "she eats fish with", "ends too early"),
        (TEXT, "fish " * 1001, "1,001 tokens, and the limit"),
    ],
)
def test_errors_name_the_source_location(text, sentence, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.Grammar(text).parse(sentence)


def test_rare_words_match_unknown_words():
    grammar = fk.Grammar.from_trees("( (S (N cats) (V nap)))\n( (S (N dogs) (V nap)))", rare=1)
    assert str(fk.Grammar(str(grammar)).parse("owls nap")[0]) == "(ROOT (S (N owls) (V nap)))"
    with pytest.raises(fk.ForeknowError, match="line 2: this tree's brackets are never closed"):
        fk.Grammar.from_trees("(S a)\n(S (N b)")


def test_infer_command(run):
    Path("my.pcfg").write_text(TEXT)
    Path("sentences.txt").write_text("fish fish\nwith forks\n")
    result = run("infer my.pcfg --json --query", "she eats")[0]
    assert (
        result["marginals"]["VP(1,2)"] == pytest.approx(1)
        and result["parses"][0]["parse"] == "(S (NP she) (VP (V eats)))"
    )
    assert "sentences.txt, line 2 has no parse: token 1" in run("infer my.pcfg --facts sentences.txt", code=2)


@pytest.mark.parametrize(
    "text",
    [
        "S -> 'a' \\\n  'b'",
        "S -> A\\\n  B | \\\n  B\n# A comment. \\\nA -> 'a'\nB -> 'b' \\\n\nB -> '\\' | '#'",
        'A -> \'a\'\n% start S\nS \\\n -> A "b" | S/NP\nS/NP -> A^<S>-1\nA^<S>-1 -> "it\'s"',
        "S -> 'a' 'b' [0.25] \\\n | 'a' \\\n [.75]",
    ],
)
def test_notation_matches_nltk(text):
    grammar = fk.Grammar(text)
    assert grammar.parse("a b")[0].leaves() == ["a", "b"]
    nltk = pytest.importorskip("nltk")
    expected = (nltk.PCFG if "[" in text else nltk.CFG).fromstring(text)
    assert grammar.start == str(expected.start())
    assert {(left, tuple(map(str, right))) for left, right in grammar.rules} == {
        (str(rule.lhs()), tuple(map(str, rule.rhs()))) for rule in expected.productions()
    }
