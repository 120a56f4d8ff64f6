"""The minibatch training loop that all tasks use."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.errors import ForeknowError
from foreknow.runtime.devices import seed_generators
from foreknow.runtime.distributed import get_process_group
from foreknow.runtime.progress import show_progress_bar
from foreknow.training.checkpoint import Checkpoints

MIN_CHECKPOINT_INTERVAL_SECONDS = 30.0
"""The minimum time between two checkpoints, in seconds."""
MIN_CHECKPOINT_INTERVAL_RATIO = 30
"""The minimum time between two checkpoints, as a multiple of the time that writing one takes."""
_WARMUP_FRACTION = 0.1
_ADAM_BETAS = (0.9, 0.99)
_MAX_GRADIENT_NORM = 1.0
logger = logging.getLogger("foreknow.training")


@dataclass
class EarlyStopping:
    """The configuration of early stopping."""

    score: Callable[[], float]
    """Returns the validation score; higher is better."""
    evaluation_interval: int
    """The number of steps between evaluations."""
    patience: int
    """Training stops after this many consecutive evaluations below `best_score - tolerance`."""
    tolerance: float
    """Later weights are selected if their score is at most this far below the best score."""


@dataclass
class TrainingState:
    """The progress of one training stage. It is stored in the stage's checkpoint."""

    step: int = 0
    selected_step: int = 0
    """The step whose weights the network has at the end of the stage."""
    best_score: float | None = None
    is_finished: bool = False


def copy_trainable_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return a copy of each parameter that requires a gradient, by name."""
    return {name: weight.detach().clone() for name, weight in network.named_parameters() if weight.requires_grad}


def _filter_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the factor of a linear warmup followed by a linear decay to 0 at `step_count`."""
    return min((step + 1) / (_WARMUP_FRACTION * step_count + 1), (1 - step / step_count) / (1 - _WARMUP_FRACTION))


class Trainer:
    """Runs the stages of a training run. Each call of `fit` is one stage.

    The random generators are seeded from `(seed, stage, step)` before each step. A run that is restarted with the same
    `checkpoints` therefore skips the completed steps and ends with the same weights as an uninterrupted run.
    """

    def __init__(self, network: nn.Module, seed: int, checkpoints: Checkpoints) -> None:
        self.network = network
        self.seed = seed
        self.checkpoints = checkpoints
        self.stage = 0
        self.process_group = get_process_group()

    def fit[Batch](
        self,
        title: str,
        groups: list[dict[str, Any]],
        batches: Iterator[Batch],
        loss: Callable[[Batch, int], Tensor],
        steps: int,
        stopping: EarlyStopping | None = None,
        stop_at: int | None = None,
        loss_shards_batch: bool = False,
    ) -> TrainingState:
        """Run the next stage with AdamW, a linear warmup and a linear decay of the learning rates.

        Args:
            title: The label of the progress bar and of log messages.
            groups: The optimizer's parameter groups, each with its peak learning rate as `lr`.
            batches: The batches of the stage from step 0, also when it resumes from a checkpoint.
            loss: Called as `loss(batch, step)`. In distributed training, a batch that is a NumPy array is sharded
                across the ranks, so the loss must be a mean over its examples. Any other batch is run by every rank.
            steps: The length of the learning rate schedule.
            stopping: Enables early stopping and the selection of weights by validation score.
            stop_at: The number of steps to run, if it is less than `steps`.
            loss_shards_batch: Whether `loss` calls `ProcessGroup.get_shard` itself. It then receives the full
                batch and the same random state on every rank, and returns this rank's term of the total loss.

        Returns:
            The final state of the stage.
        """
        self.stage += 1
        optimizer = torch.optim.AdamW(groups, betas=_ADAM_BETAS, fused=True)
        peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        final_step = stop_at or steps
        next_save_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
        self.process_group.synchronize_run((self.checkpoints.fingerprint, self.seed, steps, final_step), parameters)
        state, selected_weights = self._load_checkpoint(optimizer)
        if state.is_finished:
            self._seed_generators()
            return state
        with show_progress_bar(title, final_step, state.step) as advance:
            for batch in islice(batches, state.step, final_step):
                self._seed_generators(state.step)
                factor = _compute_learning_rate_factor(state.step, steps)
                for group, peak_learning_rate in zip(optimizer.param_groups, peak_learning_rates):
                    group["lr"] = peak_learning_rate * factor
                local_loss = (
                    loss(batch, state.step) if loss_shards_batch else self._compute_local_loss(loss, batch, state.step)
                )
                local_loss.backward()
                total_loss, is_save_due = self.process_group.all_reduce(
                    parameters, local_loss.item(), time.monotonic() >= next_save_time
                )
                if not math.isfinite(nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)):
                    raise ForeknowError(f"Training diverged at step {state.step + 1}. Lower the learning rate.")
                optimizer.step()
                optimizer.zero_grad()
                state.step += 1
                score_text = "" if state.best_score is None else f", best {state.best_score:.3f}"
                advance(1, f"loss {total_loss:.3f}{score_text}")
                if stopping and (state.step % stopping.evaluation_interval == 0 or state.step == final_step):
                    score = self.process_group.run_on_rank_zero(stopping.score)
                    if state.best_score is None or score > state.best_score:
                        state.best_score = score
                    if score >= state.best_score - stopping.tolerance:
                        state.selected_step = state.step
                        selected_weights = copy_trainable_weights(self.network)
                    if state.step - state.selected_step >= stopping.patience * stopping.evaluation_interval:
                        logger.info("%s: stopped early, at step %d of %d.", title, state.step, final_step)
                        break
                if is_save_due:
                    start_time = time.monotonic()
                    self._save_checkpoint(state, selected_weights, optimizer)
                    next_save_time = start_time + max(
                        MIN_CHECKPOINT_INTERVAL_SECONDS, MIN_CHECKPOINT_INTERVAL_RATIO * (time.monotonic() - start_time)
                    )
        self.network.load_state_dict(selected_weights, strict=False)
        state.selected_step = state.selected_step or state.step
        state.is_finished = True
        self._save_checkpoint(state, {}, None)
        self._seed_generators()
        return state

    def _seed_generators(self, *counters: int) -> None:
        """Seed from `(seed, stage, *counters)`. With no counters, this seeds the code that runs after the stage."""
        seed_generators(hash((self.seed, self.stage, *counters)), next(self.network.parameters()).device)

    def _compute_local_loss[Batch](self, loss: Callable[[Batch, int], Tensor], batch: Batch, step: int) -> Tensor:
        """Return this rank's term of the loss. The terms of all ranks sum to `loss(batch, step)`."""
        if self.process_group.size == 1:
            return loss(batch, step)
        if not isinstance(batch, np.ndarray):
            return loss(batch, step) / self.process_group.size
        shard_indices, weight = self.process_group.get_shard(len(batch))
        self._seed_generators(step, self.process_group.rank)
        return loss(cast(Batch, batch[shard_indices]), step) * (weight * len(shard_indices) / len(batch))

    def _save_checkpoint(
        self, state: TrainingState, selected_weights: dict[str, Tensor], optimizer: torch.optim.Optimizer | None
    ) -> None:
        if self.checkpoints.directory:
            tensors = {f"current/{name}": weight for name, weight in copy_trainable_weights(self.network).items()}
            tensors |= {f"selected/{name}": weight for name, weight in selected_weights.items()}
            for index, parameter_state in optimizer.state_dict()["state"].items() if optimizer else ():
                tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in parameter_state.items()}
            self.checkpoints.save(self.stage, tensors, asdict(state))

    def _load_checkpoint(self, optimizer: torch.optim.Optimizer) -> tuple[TrainingState, dict[str, Tensor]]:
        """Restore the network and `optimizer` if the stage has a checkpoint. Return `(state, selected_weights)`."""
        if (checkpoint := self.checkpoints.load(self.stage)) is None:
            return TrainingState(), {}
        tensors, state = checkpoint
        logger.info("Resuming stage %d after step %d.", self.stage, state["step"])
        self.network.load_state_dict(_filter_by_prefix(tensors, "current/"), strict=False)
        indices = {int(key.split("/")[0]) for key in _filter_by_prefix(tensors, "optimizer/")}
        optimizer_state = {index: _filter_by_prefix(tensors, f"optimizer/{index}/") for index in indices}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
        # The fused optimizer requires each moment to have the memory layout of its parameter.
        for parameter, parameter_state in optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                parameter_state[name] = torch.empty_like(parameter).copy_(parameter_state[name])
        return TrainingState(**state), _filter_by_prefix(tensors, "selected/")
