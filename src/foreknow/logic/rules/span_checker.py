"""Check the constructs of rules on spans: `forall s in`, `is`, and counts of `spans(...)`."""

from collections.abc import Callable

from foreknow.data.outputs import Tags
from foreknow.errors import format_suggestion
from foreknow.logic.rules.phrases import PhraseMatcher
from foreknow.logic.rules.spans import WORD_INPUT, get_span_types
from foreknow.logic.rules.syntax import Node, Reference, Rule
from foreknow.logic.rules.term_checker import TermChecker

_DOMAINS = ("spans", "phrases", "pattern")


class SpanChecker:
    """A rule with `forall s in` becomes the node `over(formula, domain, tags, words)`.

    Args:
        terms: The checker of the rule's terms.
        check_body: Checks an arbitrary formula, such as the body of `forall s in`.
    """

    def __init__(self, terms: TermChecker, check_body: Callable[[Node], Node]) -> None:
        self._terms = terms
        self._check_body = check_body
        self._build_error = terms.build_error

    def _find_tag_output(self, node: Node) -> tuple[Node, list[str]]:
        """Return a reference to the only output whose tags mark spans, and its span types."""
        types_by_key = {
            key: types
            for key, output in self._terms.names.outputs.items()
            if isinstance(output, Tags) and (types := get_span_types(output.names))
        }
        if len(types_by_key) != 1:
            message = f"a rule on spans needs one output with B- and I- tags, and there are {len(types_by_key)}."
            raise self._build_error(node, message)
        ((key, types),) = types_by_key.items()
        return Node("output", (), Reference(key, None, "i"), node.position), types

    def _check_types(self, nodes: tuple[Node, ...]) -> frozenset[str]:
        _, types = self._find_tag_output(nodes[0])
        for node in nodes:
            if node.op != "string" or node.value not in types:
                suggestion = format_suggestion(node.value, types)
                raise self._build_error(node, f"{node.value!r} is not a type of span in quotes.{suggestion}")
        return frozenset(node.value for node in nodes)

    def _check_domain(self, node: Node) -> Node:
        if node.value == "spans":
            tags, _ = self._find_tag_output(node)
            return Node("spans", (tags,), self._check_types(node.args), node.position)
        if node.value not in _DOMAINS:
            raise self._build_error(node, f"unknown name {node.value!r}.{format_suggestion(node.value, _DOMAINS)}")
        argument, *options = node.args
        for option in options:
            if option.value.lower().replace(" ", "_") != "ignore_case":
                raise self._build_error(option, "the only option here is ignore_case.")
        ignore_case = bool(options)
        if node.value == "phrases":
            return Node("phrases", (), PhraseMatcher(self._terms.source.lists[argument.value], ignore_case))
        pattern = f"(?i){argument.value}" if ignore_case else argument.value
        return Node("pattern", (), self._terms.compile_pattern(argument, pattern))

    def _check_quantifier(self, node: Node) -> Node:
        if len(node.value) > 1:
            raise self._build_error(node, "'forall' takes one span at a time.")
        if not self._terms.names.is_input(WORD_INPUT):
            raise self._build_error(node, f"this rule reads the words, so it needs the input {WORD_INPUT!r}.")
        self._terms.bindings[node.value[0]] = Node("span", position=node.position)
        body = self._check_body(node.args[0])
        domain = self._check_domain(node.args[1])
        tags, _ = self._find_tag_output(node)
        words = Node("input", (), Reference(WORD_INPUT, None, "i"), node.position)
        return Node("over", (body, domain, tags, words), None, node.position)

    def _check_type_test(self, node: Node) -> Node:
        subject = node.args[0]
        binding = self._terms.bindings.get(subject.value) if subject.op == "name" else None
        if binding is None or binding.op != "span":
            message = "'is' tests the type of a span, after 'forall s in phrases(...):'. Else write '='."
            raise self._build_error(node, message)
        test = Node("is", (), self._check_types(node.args[1:]), node.position)
        return test if node.op == "is" else Node("not", (test,))

    def check_formula(self, node: Node) -> Node:
        """Return the checked form of a parsed node with the operator over, listed, is or is_not."""
        if node.op == "over":
            return self._check_quantifier(node)
        if node.op != "listed":
            return self._check_type_test(node)
        if node.value != "spans":
            raise self._build_error(node, 'only spans can be counted this way, as in at most 1 of spans("TOTAL").')
        return self._check_domain(node)

    def check_references(self, rule: Rule) -> None:
        """Raise if a checked rule on spans reads anything besides spans and inputs with one value per example."""
        is_quantified = rule.body.op == "over"

        def check_node(node: Node) -> None:
            reads_tokens = node.op == "input" and node.value.variable is not None
            is_nested_count = is_quantified and node.op == "spans"
            if rule.indices or reads_tokens or is_nested_count or node.op in ("output", "belief"):
                message = "a rule on spans reads no positions or other outputs, and no count for each span."
                raise self._build_error(node, message)
            if node.op != "spans":
                for arg in node.args:
                    check_node(arg)

        check_node(rule.body.args[0] if is_quantified else rule.body)
