"""What a task needs from its caller during one training run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import torch

from foreknow.data.sources import PathLike
from foreknow.io.options import get_read_options
from foreknow.runtime.devices import choose_device, isolate_random_state, seed_generators
from foreknow.training.checkpoint import Checkpoints


@dataclass
class TrainingContext:
    """The device, the seed and the checkpoints of one run."""

    device: torch.device
    seed: int
    output_directory: PathLike | None = None
    """Where the model will be saved. Without it, no checkpoint is written."""
    options: object = None
    """The run's scalar options, which are part of the checkpoints' fingerprint."""
    report_diagnostics: bool = True
    """False in the repeated runs of a comparison, which would only repeat warnings about the data."""
    checkpoints: Checkpoints | None = field(default=None, init=False)

    def reset_random_state(self) -> None:
        """Seed torch with `seed` again, so that the next network starts from the same weights as the first."""
        seed_generators(self.seed, self.device)

    def open_checkpoints(self, inputs: Iterable[object]) -> Checkpoints:
        """Return the run's checkpoints. Those of a run with other options or another `repr` of `inputs` are ignored."""
        self.checkpoints = Checkpoints.from_output_directory(
            self.output_directory, chain([self.options, get_read_options()], inputs)
        )
        return self.checkpoints


@contextmanager
def start_training(
    device: str | None,
    seed: int,
    output_directory: PathLike | None = None,
    options: object = None,
    report_diagnostics: bool = True,
) -> Iterator[TrainingContext]:
    """Seed torch for the block and yield a context. The caller's random state is restored afterwards."""
    context = TrainingContext(choose_device(device), seed, output_directory, options, report_diagnostics)
    with isolate_random_state(context.device):
        context.reset_random_state()
        yield context
