"""Options are validated from their declarations, and messages name them as the caller writes them."""

import numpy as np
import pytest

import foreknow as fk
from foreknow.data.options import get_option_fields
from foreknow.tasks.classification.config import ClassificationConfig
from foreknow.tasks.registry import TASKS, get_config_class

ROWS = [{"age": age, "label": "ab"[age > 5]} for age in range(10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "a"}, "Unknown option 'rule' for the task 'classify'. Did you mean 'rules'?"),
        ({"unlabeled": ROWS}, "Did you mean 'unlabelled'?"),
        ({"encodin": "utf-8"}, "Did you mean 'encoding'?"),
        ({"hops": 2}, "Unknown option 'hops'"),
        ({"epochs": "3"}, "`epochs` must be a finite number, got '3'."),
        ({"epochs": float("nan")}, "`epochs` must be a finite number, got nan."),
        ({"epochs": 0}, "`epochs` must be above 0, got 0."),
        ({"batch_size": 2.5}, "`batch_size` must be an integer, got 2.5."),
        ({"seed": True}, "`seed` must be an integer, got True."),
        ({"holdout": 1.5}, "`holdout` must be at least 0 and below 1, got 1.5."),
        ({"method": "distill"}, "got 'distill'. Did you mean 'distil'?"),
        ({"text": 3}, "`text` must be a string or a list of strings, got 3."),
        ({"encoder": 3}, "`encoder` must be a string, got 3."),
    ],
)
def test_an_invalid_option_is_named_by_its_keyword(options, message):
    with pytest.raises(fk.ForeknowError) as error:
        fk.train("classify", ROWS, **options)
    assert message in str(error.value)


def test_the_command_line_names_the_flag(run):
    assert "--batch-size must be at least 1, got 0." in run("train tag x --out model --batch-size 0", code=2)


def test_values_are_normalized(tmp_path):
    options = {
        "seed": np.int64(3),
        "text": "body",
        "classes": np.array(["a", "b"]),
        "encoder": tmp_path,
        "rounds": None,
    }
    config = ClassificationConfig.from_options(options, "a test")
    assert (type(config.seed), config.text, config.classes) == (int, ("body",), ("a", "b"))
    assert (config.encoder, config.rounds) == (str(tmp_path), 3)


@pytest.mark.parametrize("task_name", TASKS)
def test_the_help_lists_exactly_the_options_of_its_task(run, task_name):
    option_fields = get_option_fields(get_config_class(task_name)).values()
    expected = {option_field.flag for option_field in option_fields if option_field.option.has_flag}
    expected |= {"--out", "--overwrite", "--json", "--encoding", "--sheet", "--decimal", "--date-order"}
    lines = run(f"train {task_name} --help").splitlines()
    assert {line.split()[0] for line in lines if line.startswith("  --")} == expected
