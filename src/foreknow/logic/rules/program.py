"""Compile checked rules: each connected component of the outputs gets the block that suits its rules."""

from collections import Counter
from collections.abc import Mapping, Sequence

from foreknow.data.outputs import Output, Tags
from foreknow.errors import IntractableError
from foreknow.inference.compiler.ordering import find_components
from foreknow.logic.rules.batch import BlockPosterior, RuleBatch, ViolationTables
from foreknow.logic.rules.chain_block import ChainBlock, can_use_chain, is_compiled_into_trellis
from foreknow.logic.rules.circuit_block import CircuitBlock, RuleCompilationError, is_compiled_into_circuit
from foreknow.logic.rules.context import RuleContext, build_code_tables
from foreknow.logic.rules.factors import Factor
from foreknow.logic.rules.lowering import TooManyCasesError
from foreknow.logic.rules.span_block import SpanBlock
from foreknow.logic.rules.spans import is_span_rule
from foreknow.logic.rules.syntax import Rule
from foreknow.logic.rules.unrolled_block import UnrolledBlock

_CELLS_PER_LOGIT = 8
"""An estimate of the intermediate values that inference stores for each logit."""


class CompiledRules:
    """The blocks and factors of a set of rules. It holds no parameters and no data of a batch.

    Raises:
        RuleCompilationError: If the rules are unsatisfiable or exceed a limit of the compiler.
    """

    def __init__(self, rules: Sequence[Rule], outputs: Mapping[str, Output]) -> None:
        self.rules = rules
        self.outputs = outputs
        self.rule_indices = {rule: index for index, rule in enumerate(rules)}
        """The column of each rule in `RuleBatch.confidences`."""
        self.document_rules = [rule for rule in rules if rule.in_document]
        """The rules that belong to no block, because the module `pairwise` approximates them."""
        self.factors: dict[Rule, Factor] = {}
        self.blocks: list[ChainBlock | CircuitBlock | UnrolledBlock] = []
        self._code_tables = build_code_tables(outputs)
        self._tabulated_rules: list[Rule] = []
        self._add_factors(self.document_rules)

        # A rule that reads no output joins the block of the first output.
        keys_by_rule = {
            rule: [reference.key for reference in rule.outputs] or list(outputs)[:1]
            for rule in rules
            if not rule.in_document
        }
        for component in find_components(outputs, keys_by_rule.values()):
            self._add_block(component, [rule for rule, keys in keys_by_rule.items() if keys[0] in component])
        self.methods = sum((block.methods for block in self.blocks), Counter[str]())
        """The number of components that each inference method handles."""
        has_tags = any(isinstance(output, Tags) for output in outputs.values())
        self.can_be_unsatisfiable = any(rule.is_hard and (has_tags or not rule.is_static) for rule in rules)
        """Whether the inputs or the length of an example could make the hard rules unsatisfiable."""

    def _add_factors(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            try:
                self.factors[rule] = Factor(rule, self._code_tables)
            except TooManyCasesError as error:
                raise RuleCompilationError([rule], error) from None

    def _add_block(self, keys: list[str], rules: list[Rule]) -> None:
        outputs = {key: self.outputs[key] for key in keys}
        has_tags = any(isinstance(output, Tags) for output in outputs.values())
        span_rules = [rule for rule in rules if is_span_rule(rule)]
        other_rules = [rule for rule in rules if rule not in span_rules]
        is_chain = has_tags and len(keys) == 1 and can_use_chain(other_rules, len(outputs[keys[0]]))
        if span_rules and not is_chain:
            raise IntractableError(
                "Rules on spans can be combined only with rules that read no other output and only a short window of "
                f"positions.\n  {span_rules[0]}"
            )
        is_compiled = is_compiled_into_trellis if is_chain else is_compiled_into_circuit
        tabulated_rules = [rule for rule in other_rules if not is_compiled(rule)]
        self._add_factors(tabulated_rules)
        self._tabulated_rules += tabulated_rules
        rule_indices = {rule: self.rule_indices[rule] for rule in rules}
        if is_chain:
            block_class = SpanBlock if span_rules else ChainBlock
            self.blocks.append(block_class(keys[0], self._code_tables[keys[0]], rule_indices, self.factors))
        elif has_tags:
            self.blocks.append(UnrolledBlock(outputs, self._code_tables, rule_indices, self.factors))
        else:
            self.blocks.append(CircuitBlock(outputs, self._code_tables, rule_indices, self.factors, {}, {}))

    def estimate_cell_count(self, length: int) -> int:
        """Estimate how many numbers inference stores for one example of `length` tokens."""
        table_cells = sum(length ** len(rule.indices) * self.factors[rule].case_count for rule in self._tabulated_rules)
        chain_cells = sum(block.cells_per_token for block in self.blocks if isinstance(block, ChainBlock))
        logit_cells = _CELLS_PER_LOGIT * sum(map(len, self.outputs.values()))
        return table_cells + length * (chain_cells + logit_cells)

    def build_tables(self, context: RuleContext) -> ViolationTables:
        """Evaluate the rules that have factors, and the rules on spans, on the inputs of one batch."""
        tables: ViolationTables = {rule: self.factors[rule].build_table(context) for rule in self._tabulated_rules}
        for block in self.blocks:
            if isinstance(block, SpanBlock):
                tables |= block.build_tables(context)
        return tables

    def build_posteriors(self, batch: RuleBatch) -> list[BlockPosterior]:
        return [block.build_posterior(batch) for block in self.blocks]
