"""Read a problem's declarations: axes, domain, fields, and known and unknown constants."""

import math
import re
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import sympy as sp
from lark import Token, Tree

from foreknow.errors import format_suggestion
from foreknow.physics.geometry.domain import Domain
from foreknow.physics.language.scope import FUNCTIONS, OPERATORS, EquationScope
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import MISSING, NOISE, Jet

TIME_AXIS_NAMES = ("t", "time")
_NAME = re.compile(r"[^\W\d_]\w*")


class Unknown(NamedTuple):
    """A constant or coefficient field to infer. The field names are the keys of its TOML table."""

    guess: float | None = None
    min: float = -math.inf
    max: float = math.inf
    of: tuple[str, ...] = ()
    """The axes that a coefficient field depends on. It is empty for a constant."""


def list_names(tree: Tree) -> list[str]:
    """Return the identifiers in `tree`, in source order."""
    return [str(token) for token in tree.scan_values(lambda t: isinstance(t, Token) and t.type == "NAME")]


def _read_number(source: ProblemSource, scope: EquationScope, key: str, value: Any) -> float:
    value = scope.read_expression(source.locate(value)) if isinstance(value, str) else value
    if not (type(value) is not bool and isinstance(value, int | float | sp.Number) and math.isfinite(value)):
        source.locate_key(key).fail(f"{key} needs a known, finite number where it has {str(value)!r}.")
    return float(value)


def _read_unknown(
    source: ProblemSource, scope: EquationScope, name: str, declaration: Any, called_with: tuple[str, ...]
) -> Unknown:
    if isinstance(declaration, str):
        declaration = {"of": _NAME.findall(declaration)}
    for key in declaration.keys() - Unknown._fields:
        source.locate_key(name).fail(
            f"an unknown has guess, min, max and of, not {key!r}.{format_suggestion(key, Unknown._fields)}"
        )
    dependent_axes = declaration.get("of") or called_with
    dependent_axes = (
        tuple(map(str, dependent_axes)) if isinstance(dependent_axes, list | tuple) else (str(dependent_axes),)
    )
    for axis in set(dependent_axes) - set(scope.axes):
        source.locate_key(name).fail(f"{axis!r} is not an axis.{format_suggestion(axis, scope.axes)}")
    numbers = {key: _read_number(source, scope, name, value) for key, value in declaration.items() if key != "of"}
    unknown = Unknown(**numbers, of=dependent_axes)
    if unknown.min >= unknown.max or (unknown.guess is not None and not unknown.min <= unknown.guess <= unknown.max):
        source.locate_key(name).fail(f"{name} needs min < max, and a guess between them.")
    return unknown


def read_domain(source: ProblemSource, scope: EquationScope, disc: Mapping[str, Any]) -> Domain:
    """Return the domain, and set `scope.radius` if it has a disc."""
    bounds = {}
    for axis, endpoints in source.entries["domain"].items():
        if axis != "disc":
            if not isinstance(endpoints, list | tuple) or len(endpoints) != 2:
                source.locate_key(axis).fail(f"an axis has two ends, as in {axis} = [0, 1].")
            bounds[axis] = (
                _read_number(source, scope, axis, endpoints[0]),
                _read_number(source, scope, axis, endpoints[1]),
            )
    if disc:
        scope.radius = radius = _read_number(source, scope, "disc", disc["radius"])
        center = [_read_number(source, scope, "disc", value) for value in disc["centre"]]
        bounds |= {
            axis: (center_value - radius, center_value + radius) for axis, center_value in zip(disc["axes"], center)
        }
    for axis, (low, high) in bounds.items():
        if low >= high:
            source.locate_key(axis).fail(f"{axis} runs from {low:g} to {high:g}. Put the lower end first.")
    return Domain(bounds, tuple(disc.get("axes", ())))


def read_disc(source: ProblemSource) -> dict[str, Any]:
    """Return the `disc` entry with its defaults filled in, or an empty dict."""
    if (declaration := source.entries["domain"].get("disc")) is None:
        return {}
    defaults: dict[str, Any] = {"axes": ["x", "y"], "centre": [0, 0], "radius": 1}
    disc = (
        defaults | {k.replace("center", "centre"): v for k, v in declaration.items()}
        if isinstance(declaration, Mapping)
        else {}
    )
    if disc.keys() != defaults.keys() or not all(
        type(disc[k]) is list and len(disc[k]) == 2 for k in ("axes", "centre")
    ):
        source.locate_key("disc").fail('write disc = {axes = ["x", "y"], centre = [0, 0], radius = 1}.')
    return disc | {"axes": list(map(str, disc["axes"]))}


def _infer_fields(source: ProblemSource, scope: EquationScope, trees: list[Tree], equations: list[Tree]) -> list[str]:
    """Return the listed fields, or else the names that are differentiated or are alone on an equation's left side."""
    fields = list(source.entries["fields"])
    reserved_names = {*source.entries["constants"], *scope.axes}
    if fields:
        return fields
    for tree in trees:
        fields += [
            stem
            for name in list_names(tree)
            if name not in reserved_names
            for stem, along in [scope.split_name(name)]
            if along
        ]
        for node in tree.iter_subtrees():
            if node.data == "subscript" or (node.data == "call" and node.children[0] in OPERATORS):
                inner = node.children[node.data == "call"]
                fields += list_names(inner) if inner.data == "name" else []
    for tree in equations:
        if tree.children[0].data == "name":
            fields += [scope.split_name(name)[0] for name in list_names(tree.children[0])]
    names_in_order = dict.fromkeys(scope.split_name(name)[0] for tree in trees for name in list_names(tree))
    return [name for name in names_in_order if name in fields and name not in reserved_names]


def _define_formulas(source: ProblemSource, scope: EquationScope, formulas: dict[str, Tree]) -> None:
    """Add the named expressions to `scope`, in dependency order."""
    dependencies = {
        name: {n if n in formulas else scope.split_name(n)[0] for n in list_names(t)} for name, t in formulas.items()
    }
    try:
        order = list(TopologicalSorter(dependencies).static_order())
    except CycleError as error:
        source.locate_key(error.args[1][0]).fail(f"these are defined by each other: {' -> '.join(error.args[1])}.")
    for name in filter(formulas.__contains__, order):
        scope.symbols[name] = scope.read_expression(source.locate(source.entries["constants"][name]), formulas[name])


def _find_time_axis(axes: Collection[str]) -> str | None:
    """Return the time axis. A declared axis `T` is time only if no other axis can be."""
    return min((axis for axis in axes if axis.lower() in TIME_AXIS_NAMES), key=lambda axis: axis == "T", default=None)


def read_scope(
    source: ProblemSource, axes: list[str], columns: Collection[str], is_dynamic: bool
) -> tuple[EquationScope, list[str], dict[str, Unknown]]:
    """Return the scope, the field names and the unknowns. The arguments are as in `read_problem`."""
    constants = source.entries["constants"]
    scope = EquationScope(axes, _find_time_axis(axes))
    for name in [*axes, *constants, *source.entries["fields"]]:
        if not _NAME.fullmatch(name) or [*axes, *constants, *source.entries["fields"]].count(name) > 1:
            source.locate_key(name).fail(f"{name!r} is named twice, or is not a letter followed by letters and digits.")
    unknown_declarations = {
        n: v for n, v in constants.items() if isinstance(v, Mapping) or str(v).lstrip().startswith("?")
    }
    formulas = {
        n: source.locate(v).parse()
        for n, v in constants.items()
        if isinstance(v, str) and n not in unknown_declarations
    }
    equations = [text.parse() for text in source.list_texts("equations")]
    trees = [*equations, *formulas.values()]
    fields = _infer_fields(source, scope, trees, equations)
    scope.symbols |= {name: sp.Symbol(name) for name in columns if name not in (*axes, *FUNCTIONS, "pi")}
    scope.symbols = {name: value for name, value in scope.symbols.items() if name.rpartition("_")[0] not in fields}
    scope.symbols |= {"?": MISSING, "noise": NOISE} if is_dynamic else {}
    scope.symbols |= {name: Jet(name) for name in fields}
    for name in constants.keys() - unknown_declarations.keys() - formulas.keys():
        scope.symbols[name] = sp.Float(_read_number(source, scope, name, constants[name]))
    calls = {str(node.children[0]): tuple(list_names(node)[1:]) for tree in trees for node in tree.find_data("call")}
    calls = {name: arguments for name, arguments in calls.items() if set(arguments) <= set(axes)}
    for name, declaration in unknown_declarations.items():
        dependent_axes = declaration.get("of") if isinstance(declaration, Mapping) else _NAME.findall(declaration)
        if dependent_axes := dependent_axes or calls.get(name):
            scope.dependent_axes[name] = (
                tuple(dependent_axes) if isinstance(dependent_axes, list | tuple) else (dependent_axes,)
            )
        scope.symbols[name] = Jet(name) if dependent_axes else sp.Symbol(name)
    _define_formulas(source, scope, formulas)
    return (
        scope,
        fields,
        {name: _read_unknown(source, scope, name, v, calls.get(name, ())) for name, v in unknown_declarations.items()},
    )
