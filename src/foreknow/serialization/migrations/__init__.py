"""The migration from format 1 to format 2.

A migration edits a `ModelState` in place, as plain data. On entry `state.manifest` is the whole old `model.json`.
It imports nothing from the tasks, so later refactoring cannot change what it does.
"""

from collections.abc import Callable
from typing import Any

from foreknow.serialization.migrations import generators, graphs, physics, questions, supervised
from foreknow.serialization.state import ModelState

_MIGRATIONS: dict[str, Callable[[ModelState[Any]], None]] = {
    "classify": supervised.migrate_classify,
    "tag": supervised.migrate_tag,
    "answer": questions.migrate_answer,
    "link": graphs.migrate_link,
    "nodes": graphs.migrate_nodes,
    "forecast": physics.migrate_forecast,
    "solve": physics.migrate_solve,
    "infill": generators.migrate_infill,
    "repose": generators.migrate_repose,
}


def migrate_format_1(state: ModelState[Any]) -> None:
    """Convert a state that was read from a format 1 directory to format 2."""
    _MIGRATIONS[state.manifest["task"]["name"]](state)
