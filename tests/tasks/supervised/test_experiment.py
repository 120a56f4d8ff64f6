"""`compare` for the tasks whose knowledge is rules."""

import re

import numpy as np
import pytest
from samples import generate_loans

import foreknow as fk
from foreknow.evaluation.effects import estimate_effect
from foreknow.evaluation.metrics import ExampleScores
from foreknow.report.comparison import write_page

SCRIPT_TAG = "<script>alert(1)</script>"
TRAINING_ROWS = [row | {"city": SCRIPT_TAG} for row in generate_loans(100) if row["age"] >= 18]
TEST_ROWS = [row | {"city": SCRIPT_TAG} for row in generate_loans(400, seed=1)]


def compare_rules(rules):
    return fk.compare("classify", TRAINING_ROWS, test=TEST_ROWS, rules=rules, seeds=3, epochs=30)


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
def test_a_correct_rule_helps_and_the_page_escapes_user_text(tmp_path):
    result = compare_rules(f'age < 18 -> label = "refused"\n0.001: city = "{SCRIPT_TAG}" -> label = "refused"')
    assert result.verdict == "helps" and result.fixed_count > 10 > result.broken_count
    assert result.rules[0].effect.low > 0 and abs(result.rules[1].effect.mean) < 0.005
    assert all((example.without, example.with_knowledge) == ("approved", "refused") for example in result.fixed[:10])
    write_page(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:"] * 2


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
@pytest.mark.parametrize(
    ("rules", "expected"),
    [('20: age > 40 -> label = "refused"', "hurts"), ('age > 99 -> label = "refused"', "unclear")],
)
def test_wrong_and_untriggered_rules(rules, expected):
    assert compare_rules(rules).verdict == expected


def test_too_few_examples_or_no_knowledge_is_refused():
    with pytest.raises(fk.ForeknowError, match="Too few examples for a verdict: 30 to train on and 10 to test on"):
        fk.compare("classify", generate_loans(40), rules='age < 18 -> label = "refused"')
    with pytest.raises(fk.ForeknowError, match="no knowledge to compare"):
        fk.compare("classify", generate_loans(400))


def test_the_interval_covers_the_true_gain():
    """The effect of the knowledge varies by example, and the accuracy by seed. The mean gain is 0."""
    rng = np.random.default_rng(0)

    def simulate_runs(accuracies):
        is_correct = rng.random((5, 100)) < accuracies + rng.normal(0, 0.03, (5, 1))
        return [ExampleScores.from_values([], run) for run in is_correct]

    is_covered = []
    for _ in range(300):
        effect = estimate_effect(simulate_runs(rng.choice([0.1, 0.9], 100)), simulate_runs(0.5), None)
        is_covered.append(effect.low <= 0 <= effect.high)
    assert 0.93 <= np.mean(is_covered) < 1
