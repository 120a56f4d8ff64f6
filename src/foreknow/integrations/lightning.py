"""Rules in a Lightning module: `RulesLoss` for its loss, and `LearnConfidences` for the `?:` rules."""

from typing import TYPE_CHECKING, Any

import torch

from foreknow.errors import DataError
from foreknow.integrations.loss import RulesLoss, ValidationSample
from foreknow.io.extras import import_extra

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["LearnConfidences", "RulesLoss"]
_Callback: Any = import_extra("lightning.pytorch", "lightning", "foreknow.integrations.lightning").Callback


def _find_learnable_losses(module: torch.nn.Module) -> list[RulesLoss]:
    return [loss for loss in module.modules() if isinstance(loss, RulesLoss) and loss.rules.learned_indices]


class LearnConfidences(_Callback):
    """Fits the `?:` rules to what a `RulesLoss` sees in each validation of `fit`, before the checkpoint is written.

    `validate` and `test` change nothing. Each of several processes fits to its own examples, and all take the mean.
    """

    def on_fit_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        for loss in _find_learnable_losses(module):
            loss.is_fitting = True

    def on_train_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        if _find_learnable_losses(module) and not trainer.enable_validation:
            raise DataError(
                "LearnConfidences fits the '?:' rules on validation data, and validation is disabled. Pass "
                "val_dataloaders to fit(), define validation_step, and keep limit_val_batches above 0."
            )

    def on_validation_epoch_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        for loss in _find_learnable_losses(module) if trainer.state.fn == "fit" else ():
            loss.validation_sample = ValidationSample()

    def on_validation_epoch_end(self, trainer: "Trainer", module: "LightningModule") -> None:
        for loss in _find_learnable_losses(module):
            sample = loss.validation_sample
            loss.validation_sample = None
            if sample is None or trainer.sanity_checking:
                continue
            if not sample.batches:
                raise DataError("validation_step must call the RulesLoss, whose '?:' rules are fitted on its inputs.")
            values = torch.tensor([confidence.value for confidence in loss.learn(sample.batches)], device=module.device)
            loss.rules.set_confidences(trainer.strategy.reduce(values, reduce_op="mean").tolist())

    def teardown(self, trainer: "Trainer", module: "LightningModule", stage: str) -> None:
        for loss in _find_learnable_losses(module):
            loss.is_fitting = False
            loss.validation_sample = None

    def on_exception(self, trainer: "Trainer", module: "LightningModule", exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")
