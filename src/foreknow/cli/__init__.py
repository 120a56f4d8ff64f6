"""The command line: it parses arguments, calls the library and prints the results."""

import errno
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from foreknow.cli.app import build_app
from foreknow.cli.output import StderrHandler, print_stderr
from foreknow.cli.startup import run_as_process
from foreknow.errors import ForeknowError, ForeknowWarning, use_flag_names
from foreknow.runtime.launcher import get_launch_info

USER_ERROR_EXIT_CODE = 2
_DISTRIBUTED_COMMANDS = ("train", "compare", "solve", "demo")
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _configure_output(is_rank_zero: bool) -> Iterator[None]:
    """Send logs and warnings to standard error. Other ranks print only errors."""
    log = logging.getLogger("foreknow")
    handler = StderrHandler()
    with warnings.catch_warnings(), use_flag_names(), ExitStack() as stack:
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO if is_rank_zero else logging.ERROR)
        if not is_rank_zero:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w", encoding="utf-8"))))
        warnings.simplefilter("default" if is_rank_zero else "ignore", ForeknowWarning)
        warnings.showwarning = lambda message, *_, **__: print_stderr(f"Warning: {message}")
        stack.callback(sys.stdout.flush)
        yield


def main(arguments: list[str] | None = None) -> None:
    """Run a command, by default that of `sys.argv`. A `ForeknowError` exits with code 2 and no traceback."""
    if arguments is None:
        return run_as_process(lambda: main(sys.argv[1:]))
    is_rank_zero = not get_launch_info().rank
    if not is_rank_zero and not (arguments and arguments[0] in _DISTRIBUTED_COMMANDS):
        sys.exit(0)
    try:
        with _configure_output(is_rank_zero):
            build_app()(arguments, prog_name="foreknow")
    except ForeknowError as error:
        print_stderr(f"Error: {error}")
        sys.exit(USER_ERROR_EXIT_CODE)
    except OSError as error:
        if error.errno not in (errno.EPIPE, *_DISK_FULL_ERRORS):
            raise
        # Flushing standard output at exit would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(1)
        print_stderr(f"Error: Cannot write {error.filename or 'the results'}: {error.strerror}.")
        sys.exit(USER_ERROR_EXIT_CODE)
