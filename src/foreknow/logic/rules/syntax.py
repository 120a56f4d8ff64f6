"""Immutable data types for rules: their source text, their syntax trees and the references in them."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from foreknow.errors import RuleError
from foreknow.io.text import read_text

MAX_CHARACTERS = 5_000_000
HARD = math.inf
"""The confidence of a hard rule."""
CONNECTIVES = ("not", "and", "or", "implies", "iff", "count")
ARITHMETIC = ("add", "multiply", "negative")
_MAX_RULE_WIDTH = 160
_MAX_EXCERPT_WIDTH = 110
_MAX_CARET_COLUMN = 70


class Node(NamedTuple):
    """One node of a syntax tree. The module `checker` lists the operators."""

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None
    """A name, a literal, a `Reference` or another attribute, whose type depends on `op`."""
    position: tuple[int, int] = (0, 0)
    """The line, counted from the first line of the rule, and the column. Both start at 1."""
    depth: int = 0

    def walk(self) -> Iterator["Node"]:
        """Yield this node and its descendants in preorder."""
        yield self
        for arg in self.args:
            yield from arg.walk()

    def has_operator(self, *ops: str) -> bool:
        """Return whether this node or a descendant has one of the operators `ops`."""
        return self.op in ops or any(arg.has_operator(*ops) for arg in self.args)


class Reference(NamedTuple):
    """An output or an input column, with the label or position that a rule reads."""

    key: str
    label: int | None = None
    """The index of the label, if the output is `Labels`."""
    variable: str | None = None
    """"i" for `tag[i-1]`, "" for a fixed position such as `tag[0]`, and None if there is no position."""
    offset: int = 0
    """-1 for `tag[i-1]`. A fixed position that is negative counts from the end of the sequence."""


class RuleSourceManifest(TypedDict):
    """The stored form of a `RuleSource`. Its keys are part of the model format."""

    text: str
    name: str
    lists: dict[str, list[str]]
    scheme: str
    parents: dict[str, str]
    choices: dict[str, list[str]]


@dataclass(frozen=True)
class RuleSource:
    """The text of some rules, with everything besides the outputs that compiling it requires."""

    text: str
    name: str = "rules"
    """The path or name that error messages cite."""
    lists: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The entries of each word list that the text names."""
    scheme: str = ""
    """Rules that the outputs imply, such as the transitions of BIO tags. Their line number is 0."""
    parents: Mapping[str, str] = field(default_factory=dict)
    """The parent of each class in a taxonomy, for the operator `under`."""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The values of each categorical output that is encoded as one label per value."""

    @classmethod
    def from_text(cls, text: "str | os.PathLike[str] | RuleSource", name: str = "rules") -> "RuleSource":
        """Return the source for `text`. A `str` is the text itself, and a `Path` is a file to read."""
        if isinstance(text, RuleSource):
            return text
        if isinstance(text, str):
            return cls(text.removeprefix("\ufeff").replace("\r\n", "\n"), name)
        return cls(read_text(text), str(text))

    def to_manifest(self) -> RuleSourceManifest:
        """Return the stored form, in which `name` has no directory."""
        return {
            "text": self.text,
            "name": os.path.basename(self.name),
            "lists": {name: list(words) for name, words in self.lists.items()},
            "scheme": self.scheme,
            "parents": dict(self.parents),
            "choices": {name: list(values) for name, values in self.choices.items()},
        }

    @classmethod
    def from_manifest(cls, manifest: RuleSourceManifest) -> "RuleSource":
        """Invert `to_manifest`."""
        return cls(
            text=manifest["text"],
            name=manifest["name"],
            lists={name: tuple(words) for name, words in manifest["lists"].items()},
            scheme=manifest["scheme"],
            parents=manifest["parents"],
            choices=manifest["choices"],
        )

    def check_length(self) -> None:
        """Raise a `RuleError` if the text exceeds `MAX_CHARACTERS`."""
        if len(self.text) > MAX_CHARACTERS:
            raise RuleError(f"{self.name} is longer than the limit of {MAX_CHARACTERS:,} characters.")

    def build_error(self, location: tuple[int, int], message: str) -> RuleError:
        """Return an error that quotes the text, with a caret at `location`: a line and a column, counted from 1."""
        line, column = location
        line_text = self.text.split("\n")[line - 1].replace("\t", " ")
        start = max(0, column - _MAX_CARET_COLUMN)
        excerpt = f"    {line_text[start : start + _MAX_EXCERPT_WIDTH]}\n    {' ' * (column - 1 - start)}^"
        return RuleError(f"{self.name}, line {line}, column {column}: {message}\n{excerpt}")


def format_rule(line: int, text: str) -> str:
    """Return a rule as messages cite it. A `line` of 0 marks a rule from `RuleSource.scheme`."""
    if len(text) > _MAX_RULE_WIDTH:
        text = text[: _MAX_RULE_WIDTH - len("...")] + "..."
    if line:
        return f"line {line}: {text}"
    origin = "tag scheme" if text.startswith("forall") else "one value"
    return f"{origin}: {text}"


def _normalize_value(value: object) -> object:
    """Return a form of `Node.value` whose `repr` is the same in every process."""
    if isinstance(value, frozenset):
        return sorted(value)
    return None if callable(value) else value


@dataclass(frozen=True, eq=False)
class Rule:
    """One rule. Rules compare and hash by identity."""

    text: str
    line: int
    body: Node
    confidence: float | None = HARD
    """`HARD`, a finite number, or None if it is learned."""
    indices: tuple[str, ...] = ()
    """The position variables of its `forall`."""
    in_document: bool = False
    """Whether its `forall` ranges over pairs of tokens in a document."""

    def __str__(self) -> str:
        return format_rule(self.line, self.text)

    @property
    def citation(self) -> dict[str, Any]:
        """The keys that identify the rule in predictions and reports."""
        return {"line": self.line, "text": self.text}

    @cached_property
    def canonical_key(self) -> str:
        """A key that is equal for rules that differ only in confidence, whitespace or source location."""
        nodes = ((node.op, len(node.args), _normalize_value(node.value)) for node in self.body.walk())
        return repr((self.indices, self.in_document, *nodes))

    @property
    def is_hard(self) -> bool:
        """Whether every assignment must satisfy the rule."""
        return self.confidence == HARD

    @cached_property
    def outputs(self) -> tuple[Reference, ...]:
        """The distinct references to outputs, in order of appearance."""
        return tuple(dict.fromkeys(node.value for node in self.body.walk() if node.op == "output"))

    @cached_property
    def is_static(self) -> bool:
        """Whether the rule reads only outputs, so that it is the same for every example."""
        return not self.body.has_operator("input", "index")

    @cached_property
    def has_quantified_output(self) -> bool:
        """Whether the rule reads an output at a position that its `forall` binds, as in `tag[i]`."""
        return any(reference.variable for reference in self.outputs)

    def locate_node(self, node: Node) -> tuple[int, int]:
        """Return the line and column in the source of a node of this rule."""
        line, column = node.position
        return self.line + max(line, 1) - 1, max(column, 1)


Source = RuleSource
"""The class name that format 1 pickles of `RulesClassifier` hold. It is part of that stored format."""
