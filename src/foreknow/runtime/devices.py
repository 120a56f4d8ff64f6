"""Device selection, random generator state and mixed precision."""

from contextlib import AbstractContextManager

import torch

from foreknow.errors import DataError


def choose_device(name: str | None) -> torch.device:
    """Return the device `name`. The default is CUDA if it is available, and otherwise the CPU."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise DataError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from None


def isolate_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the random generator state of the CPU and of `device` on exit."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the random generators that `device` uses.

    `torch.manual_seed` records a stack trace for each accelerator that is not initialized, which takes longer than a
    training step of a small network.
    """
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    elif device.type == "cuda":
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)
    else:
        torch.manual_seed(seed)


def use_mixed_precision(device: torch.device, enabled: bool) -> torch.autocast:
    """Return a bfloat16 autocast context, active only if `enabled` and if `device` supports bfloat16 natively.

    Emulated bfloat16 is many times slower than float32.
    """
    if device.type == "cuda":
        has_native_support = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_support = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_native_support)
