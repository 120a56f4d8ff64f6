"""A schema: tables, the columns that link them, and what each attribute depends on."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from foreknow.errors import RuleError, format_suggestion
from foreknow.inference.approximate.conditionals import AGGREGATES
from foreknow.logic.rules.syntax import RuleSource

_LINK = re.compile(r"(\w+)\.(\w+)\s*->\s*(\w+)(\s+or\s+none)?")
_ATTRIBUTE = re.compile(r"(\w+\.\w+)\s*(?::([^<]*))?(?:<-(.*))?")
_PARENT = re.compile(r"(?:(\w+)\s*\(\s*)?((?:\w+(?:\[\w+\])?\.)*\w+)\s*(?:=\s*([^()]*?)\s*)?(?(1)\))")


class Link(NamedTuple):
    table: str
    column: str
    target: str
    optional: bool


class Parent(NamedTuple):
    steps: tuple[tuple[Link, bool], ...]
    """Each link, and whether it is followed forwards."""
    attribute: str
    aggregate: str
    value: str | None
    """What `count` counts."""
    position: tuple[int, int]

    @property
    def is_multivalued(self) -> bool:
        return not all(forwards for _, forwards in self.steps)

    @property
    def optional(self) -> bool:
        return self.is_multivalued or any(link.optional for link, _ in self.steps)


def get_table_name(attribute: str) -> str:
    return attribute.partition(".")[0]


@dataclass
class Schema:
    source: RuleSource
    links: list[Link] = field(default_factory=list)
    parents: dict[str, list[Parent]] = field(default_factory=dict)
    """For each attribute, which is called `table.column`."""
    values: dict[str, list[str]] = field(default_factory=dict)
    """Of the attributes that list theirs."""

    def __post_init__(self) -> None:
        pending_parents = []
        for number, raw_line in enumerate(self.source.text.split("\n"), 1):
            if link := _LINK.fullmatch(line := raw_line.partition("#")[0].strip()):
                self.links.append(Link(link[1], link[2], link[3], bool(link[4])))
            elif match := _ATTRIBUTE.fullmatch(line):
                self.parents.setdefault(match[1], [])
                if match[2]:
                    self.values[match[1]] = list(dict.fromkeys(value.strip(" \"'") for value in match[2].split(",")))
                pending_parents += [
                    (match[1], text.strip(), (number, raw_line.find(text.strip()) + 1))
                    for text in (match[3] or "").split(",")
                    if match[3]
                ]
            elif line:
                raise self.source.build_error(
                    (number, 1),
                    "a line is a link, as 'course.teacher -> person', "
                    "or an attribute, as 'course.mark <- teacher.skill'.",
                )
        for attribute, text, location in pending_parents:
            self.parents[attribute].append(parent := self._parse_parent(get_table_name(attribute), text, location))
            self.parents.setdefault(parent.attribute, [])
        if not self.parents:
            raise RuleError(f"{self.source.name} names no attribute, such as 'course.mark <- teacher.skill'.")

    def _parse_parent(self, table: str, text: str, location: tuple[int, int]) -> Parent:
        if not (match := _PARENT.fullmatch(text)) or (match[1] == "count") != (match[3] is not None):
            raise self.source.build_error(
                location, "a parent is a path such as teacher.skill, mean(course.mark) or count(course.mark = a)."
            )
        if match[1] and match[1] not in AGGREGATES[1:]:
            raise self.source.build_error(
                location,
                f"the aggregates are {', '.join(AGGREGATES[1:])}.{format_suggestion(match[1], AGGREGATES[1:])}",
            )
        *names, column = match[2].split(".")
        steps = []
        for name in names:
            backwards = [link for link in self.links if link.target == table]
            steps_by_name = {f"{link.table}[{link.column}]": (link, False) for link in backwards}
            steps_by_name |= {
                link.table: (link, False) for link in backwards if [b.table for b in backwards].count(link.table) == 1
            }
            steps_by_name |= {link.column: (link, True) for link in self.links if link.table == table}
            if name not in steps_by_name and name != table:
                raise self.source.build_error(
                    location, f"no link leads from {table} to {name!r}.{format_suggestion(name, steps_by_name)}"
                )
            if name in steps_by_name:
                steps.append(steps_by_name[name])
                table = steps[-1][0].target if steps[-1][1] else steps[-1][0].table
        return Parent(tuple(steps), f"{table}.{column}", match[1] or "", match[3] and match[3].strip("\"'"), location)
