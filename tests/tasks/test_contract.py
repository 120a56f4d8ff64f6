"""What every task and every model must do."""

import json
from typing import get_args, is_typeddict

import pytest
from PIL import Image
from tiny_jobs import build_training_cases

import foreknow as fk
from foreknow.tasks.registry import TASKS, get_task

CASE_NAMES = ["table", "image", "tag", "answer", "link", "nodes", "infill", "repose", "forecast", "solve"]
OPTION_VALUES = {"explain": True, "keep": "row_id", "top": 1, "min_probability": 1.0, "keep_going": True, "seed": 1}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return build_training_cases(tmp_path_factory.mktemp("cases"))


@pytest.fixture(scope="module", params=CASE_NAMES)
def case(cases, request):
    return cases[request.param]


@pytest.fixture(scope="module")
def model(case):
    return case.train()


def to_json(predictions):
    return json.dumps(predictions, default=lambda image: Image.Image.tobytes(image).hex())


def test_every_task_has_a_case(cases):
    assert {cases[name].task for name in CASE_NAMES} == set(TASKS)


def test_a_model_names_its_task_and_has_a_json_report(case, model):
    assert isinstance(model, fk.Model)
    assert model.task_name == case.task
    assert json.loads(json.dumps(model.report)).keys() == model.report.keys()


def test_there_is_one_typed_prediction_for_each_example(case, model):
    predictions = model.predict(case.queries)
    example_count = len(case.queries["t"] if isinstance(case.queries, dict) else case.queries)
    assert len(predictions) == example_count
    assert to_json(list(model.stream(case.queries))) == to_json(predictions)
    (prediction_type,) = (
        argument
        for model_class in type(model).__mro__
        for base in vars(model_class).get("__orig_bases__", ())
        for argument in get_args(base)
        if is_typeddict(argument)
    )
    for prediction in predictions:
        assert (
            {"prediction", *prediction_type.__required_keys__}
            <= prediction.keys()
            <= prediction_type.__annotations__.keys()
        )


def test_a_saved_model_predicts_the_same(case, model, tmp_path):
    model.save(tmp_path)
    loaded = fk.load(tmp_path, "cpu")
    assert type(loaded) is type(model)
    assert loaded.report == json.loads(json.dumps(model.report))
    assert to_json(loaded.predict(case.queries)) == to_json(model.predict(case.queries))


def test_each_prediction_is_printed_on_one_line(case, model, tmp_path):
    options = {"out": tmp_path} if "out" in model.config_class.prediction_options else {}
    for prediction in model.predict(case.queries, **options):
        assert "\n" not in get_task(case.task).format_prediction(prediction)


@pytest.mark.parametrize("name", OPTION_VALUES)
def test_a_prediction_option_has_an_effect_or_is_refused(case, model, name):
    option = {name: OPTION_VALUES[name]}
    if name not in model.config_class.prediction_options:
        with pytest.raises(fk.ForeknowError, match=f"does not support `{name}`"):
            model.predict(case.queries, **option)
    elif name == "keep":
        rows = [row if isinstance(row, dict) else {"node": row} for row in case.queries]
        predictions = model.predict([row | {"row_id": f"r{index}"} for index, row in enumerate(rows)], **option)
        assert [prediction["kept"] for prediction in predictions] == [
            {"row_id": f"r{index}"} for index in range(len(rows))
        ]
    elif name == "keep_going":
        predictions = model.predict([case.queries[0], 3, case.queries[1]], **option)
        assert ["error" in prediction for prediction in predictions] == [False, True, False]
    elif (case.task, name) == ("tag", "min_probability"):
        texts = [" ".join(row["tokens"]) for row in case.queries]
        assert any(prediction["spans"] for prediction in model.predict(texts))
        assert not any(prediction["spans"] for prediction in model.predict(texts, **option))
    else:
        assert to_json(model.predict(case.queries, **option)) != to_json(model.predict(case.queries))


def test_a_misspelled_option_gets_a_suggestion(case, model):
    with pytest.raises(fk.ForeknowError, match="Did you mean 'keep_going'"):
        model.predict(case.queries, keepgoing=True)
    with pytest.raises(fk.ForeknowError, match="Did you mean 'seed'"):
        fk.train(case.task, case.data, sead=1)
