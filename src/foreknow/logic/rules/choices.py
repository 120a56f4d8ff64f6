"""Rewrite atoms on a *choice*: a categorical output that is encoded as one label per value."""

from collections.abc import Callable, Mapping, Sequence

from foreknow.data.cells import to_number
from foreknow.logic.rules.syntax import Node
from foreknow.logic.rules.truth import evaluate_truth


def format_choice_label(column: str, value: str) -> str:
    """Return the name of the label that is true if `column` has `value`. It is valid inside back quotes."""
    return f"{column} = {value}".replace("`", "'").replace("\n", " ")


def find_choice_name(node: Node, choices: Mapping[str, Sequence[str]]) -> str | None:
    """Return the first key of `choices` that the unchecked formula `node` names."""
    return next((leaf.value for leaf in node.walk() if leaf.op == "name" and leaf.value in choices), None)


def _substitute_name(node: Node, name: str, replacement: Node) -> Node:
    if node.op == "name" and node.value == name:
        return replacement._replace(position=node.position)
    return node._replace(args=tuple(_substitute_name(arg, name, replacement) for arg in node.args))


def expand_choice(atom: Node, name: str, values: Sequence[str], check_formula: Callable[[Node], Node]) -> Node:
    """Return a checked disjunction over `values`: the choice `name` has the value, and `atom` holds for it."""
    is_numeric = all(value[-1:].isdigit() and to_number(value) is not None for value in values)
    literal_op = "number" if is_numeric else "string"
    disjuncts = []
    for value in values:
        condition = check_formula(_substitute_name(atom, name, Node(literal_op, value=value)))
        label = check_formula(Node("name", (), format_choice_label(name, value), atom.position))
        if condition.has_operator("input", "output", "belief"):
            disjuncts.append(Node("and", (label, condition)))
        elif evaluate_truth(condition, lambda leaf: None):
            disjuncts.append(label)
    return Node("or", tuple(disjuncts)) if disjuncts else Node("constant", value=False)
