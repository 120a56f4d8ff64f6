"""Libraries that only some formats need."""

from importlib import import_module
from types import ModuleType

from foreknow.errors import DataError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise a `DataError` that says that `purpose` needs the optional dependency `extra`."""
    try:
        return import_module(module)
    except ImportError:
        raise DataError(f"{purpose} needs {module}. In foreknow's directory, run: pip install '.[{extra}]'") from None
