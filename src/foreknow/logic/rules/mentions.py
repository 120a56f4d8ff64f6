"""Collect the names and literals that rules use, before the outputs are known."""

from collections import defaultdict
from dataclasses import dataclass, field

from foreknow.logic.rules import dimacs
from foreknow.logic.rules.parser import parse_rules
from foreknow.logic.rules.syntax import CONNECTIVES, Node, Rule, RuleSource


@dataclass
class RuleIdentifiers:
    """The identifiers of unchecked rules, from which a task infers its outputs and the columns to read."""

    names: set[str] = field(default_factory=set)
    """Every free name."""
    flags: set[str] = field(default_factory=set)
    """The names that are used as Boolean formulas."""
    values: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each name that is compared with literals, those literals. `type(tag[i])` is listed as `type`."""

    @classmethod
    def from_source(cls, source: RuleSource) -> "RuleIdentifiers":
        if dimacs.is_dimacs(source.text):
            names = set(dimacs.get_variable_names(source))
            return cls(names, names)
        mentions = cls()
        for rule in parse_rules(source):
            mentions._add_rule(rule)
        return mentions

    def _add_rule(self, rule: Rule) -> None:
        nodes = list(rule.body.walk())
        bound_names = set(rule.indices)
        if rule.body.has_operator("listed"):
            self.values["type"] |= {arg.value for node in nodes for arg in _get_span_type_arguments(node)}
            self.names |= {"tag", "word"}
            if rule.body.op == "over":
                bound_names = {*rule.body.value, "ignore_case"}
        self._add_formula(rule.body)
        templates = "".join(node.args[1].value for node in nodes if node.op == "like")
        names = {node.value for node in nodes if node.op == "name" and f"{{{node.value}}}" not in templates}
        self.names |= names - bound_names

    def _add_formula(self, node: Node) -> None:
        if node.op in CONNECTIVES:
            for arg in node.args:
                self._add_formula(arg)
        elif node.op in ("name", "call"):
            if (name := _get_head_name(node)).lower() not in ("true", "false", "missing"):
                self.flags.add(name)
        elif node.op in ("compare", "member", "non_member"):
            for term, operand in (node.args, node.args[::-1]):
                if term.op in ("name", "index", "call") and operand.op != "file":
                    items = operand.args if operand.op == "set" else (operand,)
                    literals = {item.value for item in items if item.op in ("string", "number")}
                    self.values[_get_head_name(term)] |= literals


def _get_span_type_arguments(node: Node) -> tuple[Node, ...]:
    if node.op in ("is", "is_not"):
        return node.args[1:]
    return node.args if node.op == "listed" and node.value == "spans" else ()


def _get_head_name(node: Node) -> str:
    """Return `a` for each of `a`, `a[i]` and `a(b)`."""
    return node.value if node.op == "name" else node.args[0].value
