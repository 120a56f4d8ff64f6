"""Resolve the names in rules to outputs and input columns."""

from collections.abc import Collection, Mapping

from rapidfuzz import distance, process

from foreknow.data.outputs import Labels, Output
from foreknow.errors import DataError, format_suggestion
from foreknow.logic.rules.syntax import Reference

_MIN_LENGTH_FOR_ONE_EDIT = 3
_MIN_LENGTH_FOR_TWO_EDITS = 8


def _get_max_edit_distance(name: str) -> int:
    """Return the distance from an output's name within which `name` counts as a misspelling of it."""
    if len(name) >= _MIN_LENGTH_FOR_TWO_EDITS:
        return 2
    return 1 if len(name) >= _MIN_LENGTH_FOR_ONE_EDIT else 0


class SymbolTable:
    """The symbol table of a set of rules.

    Args:
        outputs: The outputs by key.
        inputs: The names of the input columns. If None, any name that does not resemble an output is an input.
    """

    def __init__(self, outputs: Mapping[str, Output], inputs: Collection[str] | None) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.references: dict[str, Reference] = {}
        """The reference for each name of a label or a categorical output."""
        self._keys_by_class: dict[str, str] = {}
        for key, output in outputs.items():
            if isinstance(output, Labels):
                for index, name in enumerate(output.names):
                    self.references[f"{key}.{name}" if key else name] = Reference(key, index)
            else:
                self.references[key] = Reference(key)
                self._keys_by_class |= dict.fromkeys(output.names, key)
        if conflicts := sorted(self.references.keys() & set(inputs or ())):
            raise DataError(f"{conflicts[0]!r} names both an output and an input column. Rename one of them.")

    def is_input(self, name: str) -> bool:
        if self.inputs is not None:
            return name in self.inputs
        if name in self._keys_by_class or name in self.outputs or name.split(".")[0] in self.outputs:
            return False
        unqualified_names = (qualified_name.partition(".")[2] for qualified_name in self.references)
        return not process.extractOne(
            name,
            [*self.references, *unqualified_names],
            scorer=distance.DamerauLevenshtein.distance,
            processor=str.casefold,
            score_cutoff=_get_max_edit_distance(name),
        )

    def format_unknown_name(self, name: str) -> str:
        """Return the error message for a name that is neither an output nor an input."""
        if name in self._keys_by_class:
            return f'{name!r} is a value, not a name. Put it in quotes, as in {self._keys_by_class[name]} = "{name}".'
        hint = " If it is an input column, list it in inputs=[...]." if self.inputs is None else ""
        return f"unknown name {name!r}.{format_suggestion(name, [*self.references, *(self.inputs or ())])}{hint}"
