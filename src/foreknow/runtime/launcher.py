"""The rank that a distributed launcher assigned to this process. The command line uses this without importing torch."""

import os
from typing import NamedTuple

_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
"""The environment variables of torchrun, and of the two `mpirun` variants that `accelerate launch` uses on CPUs."""


class LaunchInfo(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def get_launch_info() -> LaunchInfo:
    """Return the rank, world size and local rank of this process.

    Without `MASTER_ADDR`, processes are independent of each other, as in a hyperparameter sweep, and each has rank 0.
    """
    if "MASTER_ADDR" in os.environ:
        for rank_name, size_name, local_rank_name in _LAUNCHER_VARIABLES:
            if rank_name in os.environ and size_name in os.environ:
                local_rank = int(os.environ.get(local_rank_name, 0))
                return LaunchInfo(int(os.environ[rank_name]), int(os.environ[size_name]), local_rank)
    return LaunchInfo()
