"""The entries of a problem file, validated for structure, with the source location of each string."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from foreknow.data.sources import Knowledge
from foreknow.errors import format_suggestion
from foreknow.io.text import read_text
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.symbols import EquationError

_LIST_KEYS = ("equations", "conditions", "conserved", "fields")
_TABLE_KEYS = ("domain", "constants", "sensors")
_SCALAR_KEYS = ("time_unit", "horizon")
_MAX_CHARACTERS = 200_000
_QUOTED_STRING = re.compile(r"\"([^\"]*)\"|'([^']*)'")


@dataclass(frozen=True)
class ProblemSource:
    """A problem's display `name`, its TOML `text`, which is empty for a dict, and its parsed `entries`."""

    name: str
    text: str
    entries: dict[str, Any]

    @classmethod
    def from_input(cls, problem: Knowledge) -> "ProblemSource":
        """Load a path, TOML text, a dict with the same keys, one equation, or a list of equations."""
        if isinstance(problem, ProblemSource):
            return problem
        name = "The problem"
        text = ""
        entries = problem
        if isinstance(problem, os.PathLike) or (
            isinstance(problem, str) and ("=" not in problem or os.path.isfile(problem))
        ):
            name = str(problem)
            text = read_text(Path(problem))
        elif isinstance(problem, str) and re.search(r"^\s*equations\s*=", problem, re.MULTILINE):
            text = problem
        elif isinstance(problem, str | list | tuple):
            entries = {"equations": problem}
        elif not isinstance(problem, Mapping):
            raise EquationError(f"Equations are a path, text, a list or a dict, not a {type(problem).__name__}.")
        if len(text) > _MAX_CHARACTERS:
            raise EquationError(f"{name} has over {_MAX_CHARACTERS:,} characters, which is too many for a problem.")
        try:
            entries = dict(entries) if isinstance(entries, Mapping | list) else tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = 'Text needs straight quotes, as in nu = "0.01/pi", and a list needs commas.'
            raise EquationError(f"{name} is not valid TOML: {error}. {hint}") from None
        source = cls(name, text, {key.lower(): value for key, value in entries.items()})
        source._normalize_entries()
        return source

    def _normalize_entries(self) -> None:
        entries = self.entries
        keys = (*_LIST_KEYS, *_TABLE_KEYS, *_SCALAR_KEYS)
        for key in entries:
            if key not in keys:
                self.locate_key(key).fail(
                    f"unknown key {key!r}. The keys are {', '.join(keys)}.{format_suggestion(key, keys, 0.5)}"
                )
        for key in _TABLE_KEYS:
            if not isinstance(entries.setdefault(key, {}), Mapping):
                self.locate_key(key).fail(f"{key} is a table: write [{key}], and its entries on the lines below.")
            entries[key] = table = dict(entries[key])
            # TOML assigns a top-level key that is written after a table header to that table.
            entries.update({name: table.pop(name) for name in (*_LIST_KEYS, *_SCALAR_KEYS) if name in table})
        for key in _LIST_KEYS:
            value = entries.get(key, [])
            entries[key] = value = (
                [line for line in value.splitlines() if line.strip()] if type(value) is str else value
            )
            if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
                self.locate_key(key).fail(f'{key} must be a list of strings, as in {key} = ["...", "..."].')
        if not entries["equations"]:
            raise EquationError(f'{self.name} has no equations. Add a line such as equations = ["u_t = -u"].')

    @cached_property
    def _numbered_lines(self) -> list[tuple[str, str]]:
        """The source location and the text of each line that is not a comment."""
        lines = enumerate(self.text.splitlines(), 1)
        return [(f"{self.name}, line {number}", line) for number, line in lines if not line.lstrip().startswith("#")]

    @cached_property
    def _key_index(self) -> dict[str, EquationText]:
        """The first line that sets each key, by the key as written and in lower case."""
        exact: dict[str, EquationText] = {}
        lowercase: dict[str, EquationText] = {}
        for location, line in self._numbered_lines:
            quoted = _QUOTED_STRING.match(line.strip())
            key = quoted[0][1:-1] if quoted else line.partition("=")[0].strip(" \t[]")
            exact.setdefault(key, EquationText(line.strip(), location))
            lowercase.setdefault(key.lower(), exact[key])
        return lowercase | exact

    @cached_property
    def _string_index(self) -> dict[str, EquationText]:
        """The first occurrence of each quoted string, and of each line of a multi-line string."""
        index: dict[str, EquationText] = {}
        for location, line in self._numbered_lines:
            index.setdefault(line, EquationText(line, location))
            for match in _QUOTED_STRING.finditer(line):
                index.setdefault(text := match[0][1:-1], EquationText(text, location, match.start() + 1))
        return index

    def locate_key(self, name: str) -> EquationText:
        """Return the line that sets the key `name`."""
        return self._key_index.get(name) or self._key_index.get(name.lower()) or EquationText(name, self.name)

    def locate(self, text: str) -> EquationText:
        """Return `text` with the location of its first occurrence in the file."""
        return self._string_index.get(text) or EquationText(text, self.name)

    def list_texts(self, key: str) -> list[EquationText]:
        """Return the strings of the list `key` with their source locations."""
        return [self.locate(text) for text in self.entries[key]]

    @property
    def axes(self) -> list[str]:
        """The axis names in the order of `[domain]`, with those of a disc last."""
        disc = self.entries["domain"].get("disc")
        disc_axes = disc.get("axes", ["x", "y"]) if isinstance(disc, Mapping) else []
        disc_axes = list(map(str, disc_axes)) if isinstance(disc_axes, list) else []
        return [axis for axis in self.entries["domain"] if axis not in ("disc", *disc_axes)] + disc_axes

    @property
    def identifiers(self) -> set[str]:
        """Every identifier in the problem, and hence every name that a measurement column could have."""
        identifiers = set(
            re.findall(r"[^\W\d]\w*", json.dumps(list(self.entries.values()), default=str, ensure_ascii=False))
        )
        return identifiers | {word.rpartition("_")[0] for word in identifiers} - {""} | set(self.entries["sensors"])
