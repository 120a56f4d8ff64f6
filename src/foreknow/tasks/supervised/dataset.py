"""Training examples, read and matched with their knowledge."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from foreknow.data.examples import Example
from foreknow.data.facts import Facts
from foreknow.data.taxonomy import Taxonomy
from foreknow.logic.rules.module import Rules
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.supervised.documents import merge_documents
from foreknow.tasks.supervised.rule_inputs import compile_rules
from foreknow.tasks.supervised.schema import ExampleSchema


@dataclass(frozen=True)
class SupervisedDataset:
    """What `classify` and `tag` train on.

    Attributes:
        schema: The inputs and outputs.
        rules: The user's rules, and those that the schema, the facts and the taxonomy imply.
        examples: The labelled and unlabelled examples of the training data, in order.
        facts: A graph of concepts that the network may use.
        taxonomy: The labels' hierarchy and descriptions, which the network may use.
    """

    schema: ExampleSchema
    rules: Rules
    examples: list[Example]
    facts: Facts | None = None
    taxonomy: Taxonomy | None = None

    @classmethod
    def from_rows(cls, schema: ExampleSchema, source: RuleSource, rows: Iterable[Example]) -> Self:
        """Compile the rules, and merge the sentences of each document if a rule requires it."""
        rules = compile_rules(schema, source)
        return cls(schema, rules, list(merge_documents(rules, rows)))

    @cached_property
    def _has_label(self) -> list[bool]:
        return [self.schema.get_label(example) is not None for example in self.examples]

    @cached_property
    def labelled(self) -> list[Example]:
        return [example for example, has_label in zip(self.examples, self._has_label) if has_label]

    @cached_property
    def unlabelled(self) -> list[Example]:
        return [example for example, has_label in zip(self.examples, self._has_label) if not has_label]

    @property
    def has_user_rules(self) -> bool:
        """Whether there is a rule other than the schema's implicit ones, which have no line number."""
        return any(rule.line for rule in self.rules.rules)

    def remove_knowledge(self) -> Self:
        """Return the same examples with only the schema's implicit rules."""
        return replace(self, rules=compile_rules(self.schema, RuleSource("")), facts=None, taxonomy=None)
