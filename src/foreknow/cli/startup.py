"""Interpreter settings that shorten the start and the exit of a command, which consist mostly of garbage collection."""

import atexit
import gc
import os
import sys
from collections.abc import Callable


def _freeze_imports() -> None:
    """Exclude the objects that are alive after each import from later collections."""
    module_count = 0

    def freeze(phase: str, _: dict[str, int]) -> None:
        nonlocal module_count
        if phase == "stop" and len(sys.modules) > module_count:
            module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze)


def run_as_process(command: Callable[[], None]) -> None:
    """Run `command` with frozen imports, and end the process after the exit handlers that it registers.

    Interpreter finalization is skipped. It takes a second once torch is loaded, and it never frees frozen objects, so
    extension modules built with nanobind, such as Triton, would print a leak report.
    """
    exit_code = 1

    @atexit.register
    def exit_without_finalization() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)

    _freeze_imports()
    try:
        command()
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    exit_code = 0
