"""What rules mean, and what a faulty one is told."""

import itertools
import math
import random

import pytest
import torch

import foreknow as fk
from foreknow.errors import RuleError

ABC = fk.Labels(["a", "b", "c"])
ANIMALS = fk.Labels(["dog", "animal", "01/01", "01"])
DECISION = fk.Classes(["approved", "refused"])
TAGS = fk.Tags(["O", "B-LOC", "I-LOC"])
WORLDS = list(itertools.product((0, 1), repeat=3))


def get_allowed_worlds(text):
    return fk.Rules(text, ABC)(torch.zeros(3)).log_prob(torch.tensor(WORLDS)).isfinite().tolist()


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("not a and b or c", lambda a, b, c: ((not a) and b) or c),
        ("a or b -> c", lambda a, b, c: not (a or b) or c),
        ("a -> b -> c", lambda a, b, c: not a or not b or c),
        ("a <-> b -> c", lambda a, b, c: bool(a) == bool(not b or c)),
        ("not a = 1 and b != 0", lambda a, b, c: not a and b),
        ("At Least 2 of (a, b, not c)", lambda a, b, c: a + b + (not c) >= 2),
        ("a - b * 2 < -c", lambda a, b, c: a - b * 2 < -c),
        ("0.1 * a + 0.2 * b = 0.3", lambda a, b, c: a and b),
        ("a  # why\n\n  # a comment\n  or b\nnot c", lambda a, b, c: (a or b) and not c),
        ("\n    a → b\n    b\n      OR c\n", lambda a, b, c: (not a or b) and (b or c)),
        ("\ufeffa\r\nb\r\n", lambda a, b, c: a and b),
        ("c a comment\np cnf 3 2\n1 -2 0\n2\n3 0\n", lambda a, b, c: (a or not b) and (b or c)),
        ("c 1 c\nc 2 a\np cnf 2 1\n1 -2 0\n%\n0\n", lambda a, b, c: c or not a),
    ],
)
def test_meaning(text, meaning):
    assert get_allowed_worlds(text) == [bool(meaning(*world)) for world in WORLDS]


def test_back_quotes_hold_any_name():
    assert fk.Rules("`01/01` -> `01`", ANIMALS)(torch.tensor([-1.0, -1, 3, -1])).mode.tolist() == [0, 0, 1, 1]


def test_rule_skips_missing_values_unless_it_tests_them():
    logits = torch.tensor([[1.0, 0]] * 6)
    ages = [17, "17.5", 18, None, math.nan, "NA"]
    young = fk.Rules('not age >= 18 -> label != "approved"', DECISION)
    assert young(logits, inputs={"age": ages}).mode.tolist() == [1, 1, 0, 0, 0, 0]
    unknown = fk.Rules('missing(age) or age < 18 -> label != "approved"', DECISION)
    assert unknown(logits, inputs={"age": ages}).mode.tolist() == [1, 1, 0, 1, 1, 1]


def test_a_float32_input_is_the_decimal_it_prints_as():
    rules = fk.Rules('rate <= 0.1 -> label = "refused"', DECISION)
    assert rules(torch.tensor([[1.0, 0]] * 2), inputs={"rate": torch.tensor([0.1, 0.11])}).mode.tolist() == [1, 0]


def test_word_list_paths_are_relative_to_the_rules_file(tmp_path):
    (tmp_path / "cities.txt").write_bytes("Köln\r\n\r\n oslo \r\n".encode("cp1252"))
    (tmp_path / "my.rules").write_text(
        'forall i: word[i] in file("cities.txt") or lower(word[i]) in file("cities.txt") -> tag[i] != "O"'
    )
    q = fk.Rules(tmp_path / "my.rules", TAGS)(torch.tensor([[2.0, 1, 0]] * 3), inputs={"word": ["Köln", "in", "OSLO"]})
    assert q.mode.tolist() == [1, 0, 1]


def test_words_may_skip_the_masked_tokens():
    rules = fk.Rules('forall i: word[i-1] = "in" -> tag[i] = "B-LOC"', TAGS)
    logits = torch.tensor([[2.0, 1, 0]] * 3)
    for words in (["in", "##x", "Oslo"], ["in", "Oslo"]):
        assert rules(logits, mask=[1, 0, 1], inputs={"word": words}).mode.tolist() == [0, -100, 1]


def test_forall_over_words_can_constrain_a_class():
    rules = fk.Rules('0.5: forall i: word[i] = "debt" -> label = "refused"', DECISION)
    q = rules(torch.zeros(2, 2), inputs={"word": [["debt", "and", "debt"], ["none"]]})
    torch.testing.assert_close(q.marginals[:, 1], torch.tensor([1.0, 0]).sigmoid())


def test_beliefs_are_detached_and_in_evaluation_mode():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor([0.0, 1.0]))

        def forward(self, texts):
            assert not self.training and texts == ["fine but odd"]
            return self.weight[None]

    rules = fk.Rules('6: text like "{a} but {b}" -> label = label(b)', DECISION)
    network = Network()
    q = rules(torch.zeros(2, 2), inputs={"text": ["slow BUT fine but odd", "a butter knife"]}, model=network)
    torch.testing.assert_close(
        q.marginals, torch.stack([(6 * network.weight.softmax(0)).softmax(0), torch.full((2,), 0.5)])
    )
    assert network.training and not q.log_partition.requires_grad
    with pytest.raises(fk.ForeknowError, match="Pass model="):
        rules(torch.zeros(2), inputs={"text": "x but y"})


@pytest.mark.parametrize(
    ("text", "outputs", "message"),
    [
        ("dog -> animal\ndog -> anmial", ANIMALS, r"line 2, column 8: unknown name 'anmial'\. Did you mean 'animal'"),
        ("dog ->\n   Dog", ANIMALS, r"line 2, column 4: .* Did you mean 'dog'"),
        ("dog && animal", ANIMALS, r"line 1, column 5: .*Write 'and'"),
        ("dog ->", ANIMALS, r"line 1, column 7: the rule ends too early\. Add a name"),
        ("(dog or animal", ANIMALS, r"Add '\)'"),
        ("dog -> animal\n  animal -> dog", ANIMALS, "line 2, column 3: .*An indented line continues"),
        ("01/01 -> `01`", ANIMALS, "back quotes"),
        ("-1: dog", ANIMALS, "at least 0"),
        ("exactly 1.5 of (dog, animal)", ANIMALS, "must be an integer"),
        ('label = "aproved"', DECISION, "column 9: .*Did you mean 'approved'"),
        ("label = approved", DECISION, "Put it in quotes"),
        ("label < 2", DECISION, "classes are not all numbers"),
        ("label", DECISION, "Compare it"),
        ('text like "{a} but {b}" -> label = label(b)', DECISION, "needs a confidence"),
        ('tag[i] = "O"', TAGS, "Begin the rule with 'forall i:'"),
        ('forall i: tag = "O"', TAGS, "needs a position"),
        ('forall i: word[i] matches "(" -> tag[i] = "O"', TAGS, "not a regular expression"),
        ('forall i: word[i] in file("absent.txt") -> tag[i] = "O"', TAGS, "column 22: Cannot read"),
        ("forall i, j in document: word[i] = word[j] -> tag[i] = tag[j]", TAGS, "is soft"),
        ("not " * 500 + "dog", ANIMALS, "nests more than 100 deep"),
        ("p cnf 3 1\n1 4 0", ABC, "line 2, column 3: expected a variable from 1 to 3"),
        ("p cnf 3 2\n1 2 0", ABC, "declares 2 clauses, but there are 1"),
    ],
)
def test_error_gives_location_and_hint(text, outputs, message):
    with pytest.raises(RuleError, match=message):
        fk.Rules(text, outputs)


def test_unknown_inputs():
    with pytest.raises(RuleError, match="column 1: unknown name 'agee'. Did you mean 'age'"):
        fk.Rules("agee < 3 -> dog", ANIMALS, inputs=["age"])
    with pytest.raises(RuleError, match="column 1: unknown name 'agee'.*Did you mean 'age'"):
        fk.Rules("agee < 3 -> dog", ANIMALS)(torch.zeros(4), inputs={"age": 2})
    with pytest.raises(fk.ForeknowError, match="both an output and an input"):
        fk.Rules("dog", ANIMALS, inputs=["dog"])


@pytest.mark.parametrize(
    ("text", "requirement"), [("x < 3 -> a", "a number"), ("1: x -> a", "true, false or a probability")]
)
def test_a_cell_of_the_wrong_kind_names_its_example(text, requirement):
    with pytest.raises(fk.ForeknowError, match=f"example 1: 'x' is 'ten', but this rule needs {requirement}"):
        fk.Rules(text, ABC)(torch.zeros(2, 3), inputs={"x": [1, "ten"]})


def test_a_hard_rule_takes_no_probability():
    with pytest.raises(fk.ForeknowError, match="take no probability"):
        fk.Rules("x -> a", ABC)(torch.zeros(3), inputs={"x": 0.4})


def test_mutated_rules_run_or_raise_a_foreknow_error():
    rng = random.Random(0)
    worked = 0
    outputs = {"l": ABC, "label": fk.Classes([1, 2]), "tag": TAGS}
    rules = [
        '?: forall i : word [ i ] matches "^a" and l.a -> tag [ i - 1 ] in ( "O" , "B-LOC" )',
        "exactly 1 of ( l.a , l.b , age < 2 ) <-> label + 2 * l.c = age",
        '2 : text like "{a} x {b}" and not missing ( age ) -> label = label ( b )',
        "1 : forall i , j in document : lower ( word [ i ] ) = lower ( word [ j ] )"
        " -> type ( tag [ i ] ) = type ( tag [ j ] )",
    ]
    tokens = " ".join(rules).split()
    logits = {"l": torch.zeros(3), "label": torch.zeros(2), "tag": torch.zeros(2, 3)}
    for _ in range(1500):
        words = rng.choice(rules).split()
        for _ in range(rng.randint(1, 2)):
            index = rng.randrange(len(words))
            words[index : index + rng.randint(0, 4)] = rng.choices(tokens, k=rng.randint(0, 1))
        try:
            module = fk.Rules(" ".join(words), outputs)
            q = module(
                logits,
                inputs={"word": ["a", "a"], "age": 1, "text": "p x q"},
                model=lambda t: {k: v.expand(len(t), -1) for k, v in logits.items() if k != "tag"},
            )
            assert q.log_prob(q.mode) > -math.inf and len(q.explain()) == 1
            worked += 1
        except fk.ForeknowError:
            pass
    assert worked > 100
