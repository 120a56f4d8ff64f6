"""Expected values follow Alchemy 2's `fol.y`, `listobj.h` and `folhelper.h`."""

import math

import pytest

import foreknow as fk

DECLARATIONS = "thing = {Box}\npart = {Lid, Base}\nA(thing)\nB(thing)\nC(thing)\nP(part)\nQ(part)\n"


def compute_log_odds(formulas, facts):
    probability = fk.MarkovLogic(DECLARATIONS + formulas)(facts, "A").probabilities()["A(Box)"]
    return math.inf if probability > 1 - 1e-12 else math.log(probability / (1 - probability))


@pytest.mark.parametrize(
    ("formulas", "facts", "expected"),
    [
        ("2 A(x) ^ B(x)", ["!B(Box)"], 0),
        ("2 A(x) ^ B(x)", ["B(Box)"], 2),
        ("-2 !(!A(x) v B(x))", ["!B(Box)"], -2),
        ("2 A(x) ^ P(y)", ["P(Lid)", "P(Base)"], 4),
        ("6 A(x) ^ B(x) ^ (B(x) v C(x))", ["B(Box)"], 3),
        ("6 A(x) <=> B(x)", ["B(Box)"], 3),
        ("8 !(A(x) <=> B(x))", ["B(Box)"], -2),
        ("6 B(x) => A(x) ^ B(x)", ["B(Box)"], 3),
        ("6 B(x) => A(x) ^ A(x) ^ C(x)", ["B(Box)"], 4),
        ("B(x) => C(x) => A(x).", ["!B(Box)"], math.inf),
        ("2 B(x) v C(x) ^ A(x)", ["!B(Box)", "!C(Box)"], 1),
        ("2 !B(x) ^ C(x) => A(x)", ["!B(Box)", "C(Box)"], 2),
        ("2 EXIST y P(y) => A(x)", ["P(Lid)"], 0),
        ("2 (EXIST y P(y)) => A(x)", ["P(Lid)", "P(Base)"], 4),
        ("2 FORALL y P(y) v A(x)", ["P(Lid)"], 2),
        ("8 A(x) v EXIST y P(y) ^ Q(y)", ["P(Lid)", "!Q(Lid)"], 4),
        ("2 B(x) ^\n  C(x) =>\n  A(x)", ["B(Box)", "C(Box)"], 2),
        ("day = {Mon,\n  Tue\n}\nD(day)\n1 D(d) => A(x)", ["D(Mon)", "D(Tue)"], 2),
    ],
)
def test_weights_and_precedence_match_alchemy(formulas, facts, expected):
    assert compute_log_odds(formulas, facts) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        ("R(city)\n1 EXIST y R(y) ^ A(x)", "line 9.*List the constants"),
        ("1 [A(x) ^ B(x)]", "line 8, column 3.*square brackets"),
        ("1 A(x) ^\n  B(+x)", "line 9, column 5.*weight for each constant"),
        ("1 A(Top(x))", "Functions are not supported"),
        ("1 A(x) ^", "line 8, column 9: unexpected end of input"),
    ],
)
def test_unsupported_formulas_are_refused(formulas, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.MarkovLogic(DECLARATIONS + formulas)


def test_misspelled_predicate_in_facts_is_refused():
    model = fk.MarkovLogic("1: forall x, y: friends(x, y) and smokes(x) -> smokes(y)")
    with pytest.raises(fk.ForeknowError, match="fact 2: .*'friend'. Did you mean 'friends'"):
        model.ground(["smokes(Ann)", "friend(Ann, Bob)"], "smokes")
