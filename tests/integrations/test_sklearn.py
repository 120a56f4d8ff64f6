import pickle
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from samples import ANIMAL_RULES, generate_animals, generate_loans, generate_reviews
from scipy import sparse
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_validate,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import foreknow as fk
from foreknow.integrations.sklearn import RulesClassifier

LOANS = pd.DataFrame(generate_loans(200))
X = LOANS.drop(columns="label")
Y = LOANS["label"]
BY_INCOME = make_pipeline(make_column_transformer(("passthrough", ["income"])), LogisticRegression())


@parametrize_with_checks([RulesClassifier(LogisticRegression(), "2: x0 > 1 -> label = label")])
def test_it_is_an_estimator(estimator, check):
    check(estimator)


def test_rules_read_a_column_that_the_pipeline_drops():
    model = RulesClassifier(BY_INCOME, 'age < 18 -> label != "approved"\n2: city = "Oslo" -> label = "approved"')
    base_probabilities = model.fit(X, Y).estimator_.predict_proba(X)
    weighted = base_probabilities * np.c_[X.age >= 18, np.where(X.city == "Oslo", np.exp(-2), 1)]
    assert model.predict_proba(X) == pytest.approx(weighted / weighted.sum(1, keepdims=True))
    assert set(model.predict(X[X.age < 18])) == {"refused"} != set(model.estimator_.predict(X[X.age < 18]))
    with pytest.raises(fk.ForeknowError, match="lacks the column 'age'"):
        model.predict(X.drop(columns="age"))
    with pytest.raises(fk.ForeknowError, match="Did you mean 'age'"):
        RulesClassifier(BY_INCOME, 'aeg < 18 -> label != "approved"').fit(X, Y)


def test_confidences_are_learned_out_of_fold_and_survive_pickling(tmp_path):
    """The tree knows its training rows by heart, so on those no rule would earn anything."""
    (path := tmp_path / "my.rules").write_text('?: age < 18 -> label != "approved"\n?: age < 18 -> label = "approved"')
    forest = RandomForestClassifier(10, random_state=0)
    model = RulesClassifier(make_pipeline(BY_INCOME[0], forest), path).fit(X, Y)
    assert model.rules_.confidences[0] > 2 and model.rules_.confidences[1] == 0
    path.unlink()
    restored = pickle.loads(pickle.dumps(model))
    assert restored.rules_.confidences == model.rules_.confidences
    assert (restored.predict_proba(X) == model.predict_proba(X)).all()


def test_a_search_can_choose_the_rules():
    rules = ["", 'age < 18 -> label != "approved"', 'age > 18 -> label != "approved"']
    assert GridSearchCV(RulesClassifier(BY_INCOME), {"rules": rules}, cv=2).fit(X, Y).best_index_ == 1


@pytest.mark.parametrize("inner", [OneVsRestClassifier(LogisticRegression()), DecisionTreeClassifier(max_depth=1)])
def test_many_labels(inner):
    table = pd.DataFrame(generate_animals(100, noise=1.0))
    y = table.pop("label").str.get_dummies()
    features = table.to_numpy()
    model = RulesClassifier(inner, f"{ANIMAL_RULES}?: x0 > 1 -> dog").fit(features, y)
    animal, car, cat, dog = model.predict(features).T
    assert (dog + cat + car == 1).all() and (animal == 1 - car).all()
    assert (model.estimator_.predict(features)[:, 1:].sum(1) != 1).any()


def test_arrays_dicts_and_texts():
    numbers = X[["income", "age"]].to_numpy()
    minors = (X.age < 18).to_numpy()
    for data in (numbers, numbers.tolist(), sparse.csr_matrix(numbers)):
        model = RulesClassifier(DecisionTreeClassifier(), 'x1 < 18 -> label = "approved"').fit(data, Y)
        assert set(model.predict(data)[minors]) == {"approved"}
    model = RulesClassifier(make_pipeline(DictVectorizer(), DecisionTreeClassifier()), 'age < 18 -> label = "approved"')
    assert set(model.fit(X.to_dict("records"), Y).predict(X[minors].to_dict("records"))) == {"approved"}
    table = pd.DataFrame(generate_reviews(60))
    words = make_pipeline(CountVectorizer(), LogisticRegression())
    by_column = make_pipeline(make_column_transformer((words[0], "text")), words[1])
    asked = pd.DataFrame({"text": ["bad dull but good"]})
    for inner, form in ((words, lambda t: t["text"]), (by_column, lambda t: t[["text"]])):
        model = RulesClassifier(inner, '9: text like "{a} but {b}" -> label = label(b)').fit(form(table), table.label)
        assert [*model.estimator_.predict(form(asked)), *model.predict(form(asked))] == ["neg", "pos"]


@pytest.mark.parametrize(("name", "library"), [("lightning", "lightning.pytorch"), ("huggingface", "accelerate")])
def test_a_missing_library_gives_the_install_command(monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"foreknow.integrations.{name}", raising=False)
    with pytest.raises(fk.ForeknowError, match=rf"pip install '\.\[{name}\]'"):
        import_module(f"foreknow.integrations.{name}")


NUMERIC = X[["income", "age"]]
LEARNED = '?: age < 18 -> label != "approved"'


@pytest.mark.parametrize(
    "inner",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9),
        FixedThresholdClassifier(LogisticRegression(), threshold=-2, response_method="decision_function"),
        make_pipeline(StandardScaler(), TunedThresholdClassifierCV(LogisticRegression(), thresholds=[0.05, 0.1], cv=2)),
    ],
)
def test_without_rules_predictions_are_the_estimators(inner):
    model = RulesClassifier(inner).fit(NUMERIC, Y)
    expected = model.estimator_.predict(NUMERIC)
    assert (expected != model.classes_[model.estimator_.predict_proba(NUMERIC).argmax(1)]).any()
    assert (model.predict(NUMERIC) == expected).all()


@pytest.mark.parametrize("positive", ["approved", "refused"])
def test_the_threshold_applies_to_the_probabilities_under_the_rules(positive):
    inner = make_pipeline(BY_INCOME[0], FixedThresholdClassifier(BY_INCOME[1], threshold=0.8, pos_label=positive))
    model = RulesClassifier(inner, 'age < 18 -> label != "approved"\n1: age > 40 -> label = "approved"').fit(X, Y)
    probabilities = model.predict_proba(X)[:, list(model.classes_).index(positive)]
    assert ((model.predict(X) == positive) == (probabilities >= 0.8)).all()


@pytest.mark.parametrize("routing", [False, True])
def test_rows_of_weight_zero_do_not_move_confidences(routing):
    rows = pd.concat([X[:40].assign(age=10), X])
    y = ["approved"] * 40 + list(Y)
    with config_context(enable_metadata_routing=routing):
        final = LogisticRegression().set_fit_request(sample_weight=True) if routing else LogisticRegression()
        model = RulesClassifier(make_pipeline(BY_INCOME[0], final), LEARNED)
        expected = model.fit(X, Y).rules_.confidences
        key = "sample_weight" if routing else "logisticregression__sample_weight"
        assert model.fit(rows, y, **{key: [0] * 40 + [1] * 200}).rules_.confidences == pytest.approx(expected, rel=1e-3)
        assert model.fit(rows, y).rules_.confidences[0] < expected[0] / 2


def test_integer_weights_equal_repeated_rows():
    weights = np.arange(200) % 3
    repeated = np.repeat(np.arange(200), weights)

    def fit_confidence(rows, **params):
        folds = [(np.flatnonzero(rows % 2 == fold), np.flatnonzero(rows % 2 != fold)) for fold in (0, 1)]
        model = RulesClassifier(BY_INCOME, LEARNED, cv=folds)
        return model.fit(X.iloc[rows], Y.iloc[rows], **params).rules_.confidences[0]

    expected = fit_confidence(repeated)
    assert expected > 0 and fit_confidence(np.arange(200), logisticregression__sample_weight=weights) == pytest.approx(
        expected, rel=1e-2
    )


@pytest.mark.parametrize(("cv", "routing"), [(GroupKFold(3), False), (3, False), (GroupKFold(3), True)])
def test_groups_reach_the_splitter(cv, routing):
    """If copies of a row were in different folds, the tree would leave nothing for the rule to correct."""
    inner = make_pipeline(BY_INCOME[0], DecisionTreeClassifier(random_state=0))
    rows = np.tile(np.arange(200), 3)
    model = RulesClassifier(inner, LEARNED, cv=cv)
    with config_context(enable_metadata_routing=routing):
        if routing:
            options = {"cv": GroupKFold(2), "params": {"groups": rows}, "return_estimator": True}
            model = cross_validate(model, X.iloc[rows], Y.iloc[rows], **options)["estimator"][0]
        else:
            model.fit(X.iloc[rows], Y.iloc[rows], groups=rows)
    assert model.rules_.confidences[0] > 2


def test_groups_also_reach_an_inner_search():
    search = GridSearchCV(LogisticRegression(), {"max_iter": [100]}, cv=GroupKFold(2))
    model = RulesClassifier(search, LEARNED, cv=2).fit(NUMERIC, Y, groups=np.arange(200) // 10)
    assert model.score(NUMERIC, Y) > 0.7


def test_roc_auc_on_two_labels():
    y = np.c_[Y == "approved", X.age > 40].astype(int)
    model = RulesClassifier(OneVsRestClassifier(LogisticRegression())).fit(NUMERIC, y)
    expected = roc_auc_score(y, model.estimator_.predict_proba(NUMERIC))
    assert get_scorer("roc_auc")(model, NUMERIC, y) == pytest.approx(expected)
    assert cross_val_predict(model, NUMERIC, y, cv=2, method="predict_proba").shape == (200, 2)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
def test_arrays_and_data_frames_are_matched_by_position():
    by_name = RulesClassifier(LogisticRegression(), 'age < 30 -> label = "approved"').fit(NUMERIC, Y)
    by_position = RulesClassifier(LogisticRegression(), 'x1 < 30 -> label = "approved"').fit(NUMERIC.to_numpy(), Y)
    expected = by_name.predict(NUMERIC)
    assert set(expected[X.age < 30]) == {"approved"}
    for data in (NUMERIC, NUMERIC.to_numpy(), NUMERIC.to_numpy().tolist(), sparse.coo_array(NUMERIC.to_numpy())):
        assert (by_name.predict(data) == expected).all() and (by_position.predict(data) == expected).all()


def test_a_format_1_pickle_predicts_the_same(monkeypatch):
    """Such a pickle holds a tuple whose first item has the class `foreknow.logic.rules.syntax.Source`."""
    features = np.random.default_rng(0).normal(size=(60, 3))
    labels = np.where(features[:, 2] > 0, "high", "low")
    rules = 'x0 > 1 -> label = "low"\n?: x2 > 0 -> label = "high"'
    model = RulesClassifier(LogisticRegression(), rules).fit(features, labels)
    state = {name: value for name, value in vars(model).items() if name != "_column_names"}
    state["rules_"] = (model.rules_.source, model.rules_.outputs, ["x0", "x2"], model.rules_.confidences[1:])
    with monkeypatch.context() as patch:
        patch.setattr(RulesClassifier, "__getstate__", lambda self: state)
        stored = pickle.dumps(model, protocol=0).replace(b"syntax\nRuleSource\n", b"syntax\nSource\n")
    assert b"RuleSource" not in stored
    restored = pickle.loads(pickle.dumps(pickle.loads(stored)))
    assert restored.predict_proba(features) == pytest.approx(model.predict_proba(features))
