"""Turn parsed rules into checked rules, in which every name is resolved and every operand has the right type.

The operators of a checked tree are:

- Formulas: constant, flag, not, and, or, implies, iff, count, compare, member, matches, missing.
- Terms: number, string, output, input, index, belief, part, lower, type, add, multiply, negative.
- On spans: over, spans, is, span, phrases, pattern.

A "flag" is a label or an input that is used as a formula, and a "part" is a substring that `like` has captured.
The value of "compare" is a numeric relation, "same text", or "same value" (equal as text or as numbers).
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import regex

from foreknow.data.outputs import Labels, Output
from foreknow.data.taxonomy import get_lineage
from foreknow.errors import format_option, format_suggestion
from foreknow.logic.rules import dimacs
from foreknow.logic.rules.choices import expand_choice, find_choice_name
from foreknow.logic.rules.names import SymbolTable
from foreknow.logic.rules.parser import parse_rules
from foreknow.logic.rules.span_checker import SpanChecker
from foreknow.logic.rules.syntax import ARITHMETIC, CONNECTIVES, Node, Rule, RuleSource
from foreknow.logic.rules.term_checker import RELATIONAL_RULE_MESSAGE, TermChecker

MAX_FORALL_VARIABLES = 3


def check_rules(source: RuleSource, outputs: Mapping[str, Output], inputs: Collection[str] | None) -> list[Rule]:
    """Parse and check the rules of `source`, followed by those of `source.scheme`."""
    names = SymbolTable(outputs, inputs)
    if dimacs.is_dimacs(source.text):
        labels = [name for name, reference in names.references.items() if reference.label is not None]
        parsed_rules = dimacs.parse_clauses(source, labels)
    else:
        parsed_rules = parse_rules(source)
    rules = [_RuleChecker(source, names, rule).check_rule() for rule in parsed_rules]
    scheme = RuleSource(source.scheme, "the tag scheme")
    rules += [replace(_RuleChecker(scheme, names, rule).check_rule(), line=0) for rule in parse_rules(scheme)]
    return rules


def _convert_template(template: str) -> str:
    """Return the regular expression for a template of `like`, with a group for each `{name}`."""
    literals = regex.split(r"\{\w+\}", template)
    patterns = (r"\s+".join(map(regex.escape, literal.split(" "))) for literal in literals)
    return r"(?is)\A" + "(.+?)".join(patterns) + r"\Z"


class _RuleChecker(TermChecker):
    """Checks the formulas of one rule."""

    def __init__(self, source: RuleSource, names: SymbolTable, rule: Rule) -> None:
        super().__init__(source, names, rule)
        self._span_checker = SpanChecker(self, self.check_formula)

    def check_rule(self) -> Rule:
        rule = replace(self.rule, body=self.check_formula(self.rule.body))
        if rule.body.has_operator("spans", "over"):
            self._span_checker.check_references(rule)
            return rule
        if rule.is_hard and (belief := next((node for node in rule.body.walk() if node.op == "belief"), None)):
            raise self.build_error(belief, "a belief is a probability, so the rule needs a confidence, such as '?:'.")
        if len(set(rule.indices)) < len(rule.indices) or len(rule.indices) > MAX_FORALL_VARIABLES:
            raise self.build_error(rule.body, f"'forall' takes 1 to {MAX_FORALL_VARIABLES} distinct variables.")
        if rule.indices:
            used_variables = {node.value.variable for node in rule.body.walk() if node.op in ("input", "output")}
            if used_variables.isdisjoint(rule.indices):
                raise self.build_error(rule.body, f"nothing is read at a position, as in tag[{rule.indices[0]}].")
        return rule

    def check_formula(self, node: Node) -> Node:
        """Return the checked form of a parsed formula."""
        op = node.op
        if op == "exists" or (op == "call" and len(node.args) > 2):
            raise self.build_error(node, RELATIONAL_RULE_MESSAGE)
        if op in ("over", "listed", "is", "is_not"):
            return self._span_checker.check_formula(node)
        if op in CONNECTIVES:
            if op == "count" and any(bound % 1 > 0 for bound in node.value):
                raise self.build_error(node, "a count must be an integer.")
            return node._replace(args=tuple(map(self.check_formula, node.args)))
        if op != "name" and (name := find_choice_name(node, self.source.choices)):
            return self._check_choice(node, name)
        if op == "under":
            return self._check_under(node)
        if op == "compare":
            return self._check_comparison(node)
        if op == "member":
            return self._check_membership(node)
        if op == "non_member":
            return Node("not", (self._check_membership(node),))
        if op in ("matches", "like"):
            return self._check_pattern(node)
        if op == "call" and node.args[0].value.lower() == "missing":
            return self._check_missing(node.args[1])
        if op == "name" and node.value.lower() in ("true", "false") and node.value not in self.names.references:
            return Node("constant", value=node.value.lower() == "true")
        return self._check_flag(node)

    def _check_flag(self, node: Node) -> Node:
        term = self.check_term(node)
        output = self.get_output(term)
        if term.op == "input" or isinstance(output, Labels):
            return Node("flag", (term,), position=node.position)
        example = f', as in ... = "{output.names[0]}"' if output else ""
        raise self.build_error(node, f"this is a value, not true or false. Compare it with something{example}.")

    def _check_missing(self, argument: Node) -> Node:
        """The value of the result says whether spellings such as NA count as missing, which they do not in tokens."""
        column = self.check_term(argument)
        if column.op not in ("input", "part"):
            raise self.build_error(argument, "missing() takes an input column.")
        return Node("missing", (column,), column.op == "input" and column.value.variable is None)

    def _check_choice(self, atom: Node, name: str) -> Node:
        values = self.source.choices[name]
        is_direct_operand = any(arg.op == "name" and arg.value == name for arg in atom.args)
        if atom.op in ("compare", "member", "non_member") and is_direct_operand:
            for operand in atom.args:
                for item in operand.args if operand.op == "set" else (operand,):
                    if item.op == "string":
                        self.require_in_domain(item, values)
        return expand_choice(atom, name, values, self.check_formula)

    def _check_under(self, node: Node) -> Node:
        """Check `x under "ancestor"`, which is true for the ancestor itself and for its descendants."""
        parents = self.source.parents
        subject, ancestor = node.args
        if not parents:
            raise self.build_error(ancestor, f"'under' needs {format_option('labels')}.")
        if ancestor.value not in parents:
            suggestion = format_suggestion(ancestor.value, parents)
            raise self.build_error(ancestor, f"{ancestor.value!r} is not in the taxonomy.{suggestion}")
        if subject.value == "label" and "label" not in self.names.references:
            # In a multi-label task each label implies its ancestors, so the ancestor's own label decides.
            return self.check_formula(ancestor._replace(op="name"))
        descendants = frozenset(label for label in parents if ancestor.value in get_lineage(parents, label))
        return Node("member", (self.require_text(self.check_term(subject)),), descendants)

    def _check_comparison(self, node: Node) -> Node:
        operands = tuple(map(self.check_term, node.args))
        if node.value not in ("=", "!="):
            return Node("compare", tuple(map(self.require_number, operands)), node.value)
        left, right = operands
        self.check_literal(left, right)
        self.check_literal(right, left)
        if any(operand.op in ("index", *ARITHMETIC) for operand in operands):
            relation = "=="
            operands = tuple(map(self.require_number, operands))
        elif any(map(self.is_number, operands)) and all(map(self.can_be_number, operands)):
            relation = "=="
        elif left.op == right.op == "input" and left.value.variable is None:
            relation = "same value"
        else:
            relation = "same text"
        equality = Node("compare", operands, relation)
        return equality if node.value == "=" else Node("not", (equality,))

    def _check_membership(self, node: Node) -> Node:
        element, collection = node.args
        term = self.check_term(element)
        if collection.op == "file":
            if collection.value.lower() != "file":
                raise self.build_error(collection, f"unknown list {collection.value!r}. Did you mean 'file'?")
            return Node("member", (self.require_text(term),), frozenset(self.source.lists[collection.args[0].value]))
        items = [self.check_term(item) for item in collection.args]
        for item in items:
            self.check_literal(item, term)
        if all(item.op == "string" for item in items):
            return Node("member", (self.require_text(term),), frozenset(item.value for item in items))
        equalities = (Node("compare", (element, item), "=") for item in collection.args)
        return Node("or", tuple(map(self._check_comparison, equalities)))

    def _check_pattern(self, node: Node) -> Node:
        """Check `matches` or `like`. The latter also binds a name to each part that its template captures."""
        subject, literal = node.args
        term = self.require_text(self.check_term(subject))
        if node.op == "matches":
            return Node("matches", (term,), self.compile_pattern(literal, literal.value))
        pattern = self.compile_pattern(literal, _convert_template(literal.value))
        for group, name in enumerate(regex.findall(r"\{(\w+)\}", literal.value), 1):
            if name in self.names.references or name in self.bindings or name in (self.names.inputs or ()):
                raise self.build_error(literal, f"the name {name!r} is already defined. Rename this part.")
            if not term.has_operator("input") or term.has_operator("output"):
                raise self.build_error(term, "'like' takes its parts from an input column.")
            self.bindings[name] = Node("part", (term,), (pattern, group))
        return Node("matches", (term,), pattern)
