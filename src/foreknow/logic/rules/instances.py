"""The instances of one rule in a batch. Arrays broadcast to the axes `(examples, instances, cases)`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from foreknow.errors import DataError, IntractableError
from foreknow.logic.rules.context import RuleContext
from foreknow.logic.rules.syntax import ARITHMETIC, Node, Reference, Rule
from foreknow.logic.rules.truth import OUT_OF_RANGE, BeliefColumn, CellError, CodedColumn, evaluate_text, evaluate_truth

MAX_INSTANCES = 20_000_000

type TokenIndices = tuple[np.ndarray, np.ndarray]
"""Indices of examples, and positions within them."""
type OutputReader = Callable[[Reference, np.ndarray, np.ndarray], np.ndarray]
"""Returns the codes of an output at some examples and positions. A position is valid or is `OUT_OF_RANGE`."""
type Features = Mapping[Hashable, CodedColumn | np.ndarray]
"""The values of "feature" leaves by index, and of the leaves of a rule on spans by `(op, value)`."""


def build_output_reader(assignment: Mapping[str, np.ndarray]) -> OutputReader:
    """Return the reader for one assignment of values to the outputs of each example."""

    def read_output(reference: Reference, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        values = assignment[reference.key]
        if reference.variable is None:
            return (values[examples] if reference.label is None else values[examples, reference.label]).astype(int)
        return np.where(positions == OUT_OF_RANGE, OUT_OF_RANGE, values[examples, positions] if values.size else 0)

    return read_output


@dataclass
class RuleInstances:
    """Instances of `rule`, with the values that their leaves read."""

    rule: Rule
    context: RuleContext
    examples: np.ndarray
    """The example of each instance, as an index into `context`."""
    bindings: Mapping[str, TokenIndices]
    """The token that each variable of the `forall` stands for."""
    is_valid: np.ndarray
    """False for an instance that lies in the padding of its example."""
    read_output: OutputReader | None = None
    features: Features = field(default_factory=dict)

    @classmethod
    def from_rule(cls, rule: Rule, context: RuleContext, examples: np.ndarray | None = None) -> "RuleInstances":
        """Return every instance in `examples`, by default all. A `forall` ranges up to the batch's maximum length."""
        examples = (np.arange(context.example_count) if examples is None else examples)[:, None, None]
        instances = cls(rule, context, examples, {}, np.ones((len(examples), 1, 1), dtype=bool))
        if arity := len(rule.indices):
            leaves = (node for node in rule.body.walk() if node.op in ("input", "output") and node.value.variable)
            lengths = instances._get_lengths(next(leaves))
            max_length = int(lengths.max(initial=0))
            if arity > 1 and len(examples) * max_length**arity > MAX_INSTANCES:
                raise IntractableError(
                    f"This rule has too many instances on {max_length:,} tokens. If it relates equal words, write "
                    f"'forall i, j in document:'.\n  {rule}"
                )
            grid = np.indices((max_length,) * arity).reshape(arity, 1, -1, 1)
            instances.bindings = {variable: (examples, positions) for variable, positions in zip(rule.indices, grid)}
            instances.is_valid = grid.max(0) < lengths[examples]
        return instances

    def _get_sequence_key(self) -> str | None:
        """Return the `Tags` output with whose tokens the rule's input columns are aligned, if there is one."""
        keys = (reference.key for reference in self.rule.outputs if reference.variable is not None)
        return next(keys, next(iter(self.context.masks), None))

    def _get_lengths(self, leaf: Node) -> np.ndarray:
        key = leaf.value.key if leaf.op == "output" else self._get_sequence_key()
        if key is not None:
            return self.context.lengths[key]
        return (self.context.get_token_column(leaf.value.key).codes != OUT_OF_RANGE).sum(1)

    def locate_leaf(self, leaf: Node) -> TokenIndices:
        """Return the token that an "input" or "output" leaf reads in each instance."""
        _, _, variable, offset = leaf.value
        if variable is None:
            return self.examples, np.zeros((), dtype=int)
        if variable:
            examples, origins = self.bindings[variable]
            lengths = self._get_lengths(leaf)[examples]
        else:
            examples = self.examples
            lengths = self._get_lengths(leaf)[examples]
            origins = lengths if offset < 0 else np.zeros_like(lengths)
        positions = origins + offset
        return examples, np.where((positions >= 0) & (positions < lengths), positions, OUT_OF_RANGE)

    def read_leaf(self, leaf: Node) -> CodedColumn | BeliefColumn | np.ndarray:
        """The `LeafReader` of these instances."""
        if leaf.op == "feature":
            return self.features[leaf.value]
        if leaf.op in ("span", "spans", "is"):
            return self.features[leaf.op, leaf.value]
        if leaf.op == "index":
            _, positions = self.bindings[leaf.value]
            return positions.astype(float)
        reference = leaf.value
        if leaf.op == "belief":
            probabilities = self.context.get_belief(reference, evaluate_text(leaf.args[0], self.read_leaf))
            return BeliefColumn(probabilities, self.context.code_tables[reference.key])
        examples, positions = self.locate_leaf(leaf)
        if leaf.op == "output":
            assert self.read_output is not None
            return CodedColumn(
                self.read_output(reference, examples, positions), self.context.code_tables[reference.key]
            )
        if reference.variable is None:
            column = self.context.get_example_column(reference.key)
            return CodedColumn(column.codes[examples], column.table)
        column = self.context.get_token_column(reference.key, self._get_sequence_key())
        return CodedColumn(column.codes[examples, positions], column.table)

    def get_applicable_mask(self) -> np.ndarray:
        """An instance is applicable unless it reads a missing value that the rule does not test with `missing`."""
        mask = self.is_valid
        if not self.rule.is_static:
            tested_terms = {_strip_position(node.args[0]) for node in self.rule.body.walk() if node.op == "missing"}
            for term, is_numeric in _iterate_input_terms(self.rule.body, is_numeric=False):
                if _strip_position(term) not in tested_terms:
                    column = evaluate_text(term, self.read_leaf)
                    mask = mask & ~column.table.get_missing_mask(is_numeric)[column.codes]
        return mask

    def evaluate_formula(self, node: Node) -> np.ndarray:
        """Return the truth of `node` in each instance, or raise a `DataError` that names an invalid input cell."""
        try:
            self._check_boolean_inputs(node, requires_boolean=self.rule.is_hard)
            return evaluate_truth(node, self.read_leaf)
        except CellError as error:
            name = next((leaf.value.key for leaf in error.term.walk() if leaf.op == "input"), "a span")
            is_invalid, examples = np.broadcast_arrays(error.is_invalid, self.examples)
            location = self.context.format_location(int(examples[is_invalid][0]))
            raise DataError(
                f"{location}: {name!r} is {error.text!r}, but this rule needs {error.requirement}.\n  {self.rule}"
            ) from None

    def _check_boolean_inputs(self, node: Node, requires_boolean: bool) -> None:
        """Raise if an input that is a probability occurs in a hard rule or inside a count."""
        if node.op == "flag" and requires_boolean and node.args[0].op == "input":
            column = evaluate_text(node.args[0], self.read_leaf)
            if (is_fractional := ((column.table.numbers % 1) > 0)[column.codes]).any():
                requirement = "true or false: hard rules and counts take no probability"
                raise CellError(node.args[0], column, is_fractional, requirement)
        for arg in node.args:
            self._check_boolean_inputs(arg, requires_boolean or node.op == "count")

    def compute_violations(self, body: Node | None = None) -> np.ndarray:
        """Return 1 − truth of `body`, by default the rule's, where an instance is applicable, and 0 elsewhere."""
        return self.get_applicable_mask() * (1 - self.evaluate_formula(body or self.rule.body))


def _strip_position(term: Node) -> tuple[object, ...]:
    return term.op, term.args, term.value


def _iterate_input_terms(node: Node, is_numeric: bool) -> Iterator[tuple[Node, bool]]:
    """Yield each input or part that `node` reads, and whether it is read as a number."""
    if node.op in ("input", "part"):
        yield node, is_numeric
        return
    has_numeric_args = node.op in ("flag", *ARITHMETIC) or (node.op == "compare" and not node.value.startswith("same"))
    for arg in node.args:
        yield from _iterate_input_terms(arg, has_numeric_args)
