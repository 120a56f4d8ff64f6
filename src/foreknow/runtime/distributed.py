"""Data-parallel training over `torch.distributed`.

Every rank runs the entire program on the same data, and therefore samples the same batches. Each rank computes the loss
on its shard of a batch, and the gradients are summed. Operations whose result may differ between ranks, such as file
access, run on rank 0, which broadcasts the result.
"""

import atexit
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from foreknow.errors import DataError, ForeknowError
from foreknow.runtime.launcher import get_launch_info

PROCESS_GROUP_TIMEOUT = timedelta(days=1)
"""Long, because the other ranks wait during `run_on_rank_zero`. A rank that exits is detected without the timeout."""
_MAX_ERROR_LENGTH = 200
logger = logging.getLogger("foreknow")


@contextmanager
def _wrap_communication_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        detail = str(error)[:_MAX_ERROR_LENGTH]
        raise ForeknowError(f"Communication with another process failed; see that process's log. {detail}") from error


@dataclass(frozen=True)
class ProcessGroup:
    """Collective operations over `torch.distributed`.

    Every rank must call the same methods in the same order. If `size` is 1, no communication takes place.
    """

    rank: int = 0
    size: int = 1

    def get_shard(self, count: int) -> tuple[np.ndarray, int]:
        """Return `(shard_indices, weight)` for this rank in a batch of `count` examples.

        The weight is 1, unless the shard would be empty. It is then 0, and the shard is the first example.
        """
        return (np.arange(self.rank, count, self.size), 1) if self.rank < count else (np.arange(1), 0)

    def compute_local_fraction(self, count: int) -> float:
        """Return `count` divided by its sum over all ranks: the weight of a local mean in the global mean."""
        if self.size == 1:
            return 1.0
        counts = [0] * self.size
        with _wrap_communication_errors():
            dist.all_gather_object(counts, count)
        return count / max(sum(counts), 1)

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 only. Every rank returns its result or raises its `ForeknowError`."""
        if self.size == 1:
            return function()
        payload: list[Any] = [None, None]
        if self.rank == 0:
            try:
                with _use_process_group(ProcessGroup()):
                    payload[0] = function()
            except ForeknowError as error:
                with _wrap_communication_errors():
                    dist.broadcast_object_list([None, str(error)])
                raise
        with _wrap_communication_errors():
            dist.broadcast_object_list(payload)
        result, error_message = payload
        if error_message is not None:
            raise ForeknowError(error_message)
        return result

    def synchronize_run(self, run_identity: object, parameters: Sequence[Tensor]) -> None:
        """Check that `run_identity` and the parameter shapes are equal on all ranks, and broadcast rank 0's weights."""
        if self.size > 1:
            identities: list[object] = [None] * self.size
            with _wrap_communication_errors():
                dist.all_gather_object(identities, (run_identity, [parameter.shape for parameter in parameters]))
                if any(identity != identities[0] for identity in identities):
                    raise DataError(
                        "The processes received different data or options. Pass the same seed, options and complete "
                        "data to every rank; each batch is sharded across the ranks."
                    )
                for parameter in parameters:
                    dist.broadcast(parameter.data, 0)

    def all_reduce(self, parameters: Sequence[Tensor], *scalars: float) -> Sequence[float]:
        """Sum the gradients of `parameters` in place over all ranks, and return the sums of `scalars`.

        This takes one collective operation. A gradient that is None on every rank stays None.
        """
        if self.size == 1:
            return scalars
        metadata = parameters[0].new_tensor([*scalars, *(parameter.grad is not None for parameter in parameters)])
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]
        buffer = torch.cat([*(gradient.flatten() for gradient in gradients), metadata])
        with _wrap_communication_errors():
            dist.all_reduce(buffer)
        *gradients, metadata = buffer.split([*(parameter.numel() for parameter in parameters), len(metadata)])
        sums = metadata.tolist()
        for parameter, gradient, contributing_rank_count in zip(parameters, gradients, sums[len(scalars) :]):
            if contributing_rank_count:
                # The fused optimizer requires each gradient to have the memory layout of its parameter.
                parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        return sums[: len(scalars)]


_CURRENT_GROUP: ContextVar[ProcessGroup | None] = ContextVar("process_group", default=None)


def get_process_group() -> ProcessGroup:
    """Return the current process group. Outside `distributed_context`, its size is 1."""
    return _CURRENT_GROUP.get() or ProcessGroup()


@contextmanager
def _use_process_group(group: ProcessGroup) -> Iterator[None]:
    token = _CURRENT_GROUP.set(group)
    try:
        yield
    finally:
        _CURRENT_GROUP.reset(token)


def _close_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def distributed_context() -> Iterator[None]:
    """Within this context, `get_process_group` returns the group of all processes that the launcher started."""
    launch = get_launch_info()
    if _CURRENT_GROUP.get() or launch.size == 1:
        yield
        return
    logger.info("Joining a group of %d processes.", launch.size)
    if not dist.is_initialized():
        if gpu_count := torch.cuda.device_count():
            torch.cuda.set_device(launch.local_rank % gpu_count)
        with _wrap_communication_errors():
            backend = "cpu:gloo,cuda:nccl" if gpu_count else "gloo"
            dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT, world_size=launch.size, rank=launch.rank)
        atexit.register(_close_process_group)
    with _use_process_group(ProcessGroup(launch.rank, launch.size)):
        yield
