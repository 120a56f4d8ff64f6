"""`train`, `load`, `compare` and `solve`, written once for every task."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from foreknow.data.sources import Data, Knowledge, PathLike
from foreknow.errors import DataError, format_option
from foreknow.evaluation.comparison import Comparison, run_comparison
from foreknow.io.options import OPTION_NAMES, accept_read_options
from foreknow.runtime.distributed import distributed_context, get_process_group
from foreknow.runtime.threads import register_fork_handler
from foreknow.serialization.directory import check_replaceable_model
from foreknow.tasks.base import Model, load_model
from foreknow.tasks.config import TaskConfig
from foreknow.tasks.registry import get_config_class, get_task
from foreknow.training.context import start_training

if TYPE_CHECKING:
    from foreknow.tasks.pde_solving.model import Solution

MIN_SEED_COUNT = 2


def _parse_config(task_name: str, options: Mapping[str, Any], *other_names: str) -> TaskConfig:
    return get_config_class(task_name).from_options(options, f"the task {task_name!r}", (*other_names, *OPTION_NAMES))


def _fit_and_save(data: Data, config: TaskConfig, out: PathLike | None) -> Model[Any]:
    task = get_task(config.task_name)
    dataset = task.load_dataset(data, config)
    with start_training(config.device, config.seed, out, config.get_checked_values()) as context:
        model: Model[Any] = task.fit_model(dataset, config, context)
    if out is not None:
        get_process_group().run_on_rank_zero(partial(model.save, out))
    if context.checkpoints:
        get_process_group().run_on_rank_zero(context.checkpoints.clear)
    return model


@accept_read_options
def train(
    task: str, data: Data = None, *, out: PathLike | None = None, overwrite: bool = False, **options: Any
) -> Model[Any]:
    """Train a model from examples and knowledge.

    Under `torchrun` or `accelerate launch`, every process makes the same call, and together they train one model.

    Args:
        task: "classify", "tag", "answer", "link", "nodes", "forecast", "solve", "infill" or "repose".
        data: The training examples: a path, a DataFrame or a list of dicts.
        out: The directory to save the model in. With it, repeating the call resumes an interrupted run.
        overwrite: Whether `out` may hold a model of another task, or one that was updated after training.
        options: The knowledge (`rules`, `facts`, `documents` or `equations`) and the task's other options, which
            `foreknow train TASK --help` lists.

    Returns:
        The trained model.

    Raises:
        ForeknowError: If an option, the data or the knowledge is invalid.

    Example:
        >>> import foreknow as fk
        >>> rows = [{"age": age, "label": "approved" if age > 30 else "refused"} for age in range(10, 70)]
        >>> model = fk.train("classify", rows, rules='age < 18 -> label != "approved"', epochs=1)
        >>> model.predict([{"age": 12}])[0]["prediction"]
        'refused'
    """
    config = _parse_config(task, options, "out", "overwrite")
    is_distributed = get_task(task).is_distributed
    register_fork_handler()
    if out is None and not is_distributed:
        return _fit_and_save(data, config, out)
    with distributed_context():
        run_on_rank_zero = get_process_group().run_on_rank_zero
        if out is not None:
            run_on_rank_zero(partial(check_replaceable_model, out, task, overwrite))
        if out is None or is_distributed:
            return _fit_and_save(data, config, out)
        # The other ranks open the saved model, since a return value would be pickled and broadcast.
        models = []
        run_on_rank_zero(lambda: models.append(_fit_and_save(data, config, out)))
    return models[0] if models else load(out, config.device)


def solve(problem: Knowledge, data: Data = None, **options: Any) -> "Solution":
    """Find a network that satisfies equations, and infer their unknowns from measurements.

    Args:
        problem: The equations, conditions and domain: a path, TOML text, or a dict with the same keys.
        data: Measurements: a path, a DataFrame, a list of dicts or a dict of columns.
        options: `out`, `overwrite`, `seconds`, `seed`, and the network's `width`, `depth` and `points`.

    Returns:
        A model that is also a torch module from points `(..., axes)` to fields `(..., fields)`.

    Example:
        >>> import foreknow as fk
        >>> solution = fk.solve({"equations": ["u_t = -u"], "conditions": ["u(0) = 1"], "domain": {"t": [0, 1]}})
        >>> round(float(solution.at({"t": 1.0})["u"]), 3)
        0.368
    """
    return cast("Solution", train("solve", data, equations=problem, **options))


def load(path: PathLike, device: str | None = None) -> Model[Any]:
    """Open a model directory that this release or an earlier one wrote. No code from it is run.

    Args:
        path: The directory that `train` or `Model.save` wrote.
        device: A torch device, such as "cpu" or "cuda"; by default a GPU if there is one.

    Returns:
        The model.

    Raises:
        ModelError: If the directory is damaged, holds no model, or has a newer format.
    """
    return load_model(path, device)


@accept_read_options
def compare(task: str, data: Data, *, test: Data = None, seeds: int = 5, **options: Any) -> Comparison:
    """Train with and without the knowledge, all else equal, and estimate the difference on test examples.

    Args:
        task: The name of a task, as for `train`.
        data: The training examples.
        test: The examples to score on; by default a quarter of `data`.
        seeds: How many pairs of models to train.
        options: The options of `train`.

    Returns:
        Each seed's scores, the gain with its 95% interval, and a `verdict` of "helps", "hurts" or "unclear".
    """
    if not isinstance(seeds, int) or seeds < MIN_SEED_COUNT:
        raise DataError(f"{format_option('seeds')} must be an integer of at least {MIN_SEED_COUNT}, got {seeds!r}.")
    config = _parse_config(task, get_config_class(task).comparison_defaults | options, "test", "seeds")
    with distributed_context():
        experiment = get_task(task).build_experiment(data, test, config)
        return run_comparison(task, experiment, range(config.seed, config.seed + seeds), config.device)
