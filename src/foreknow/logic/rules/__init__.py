"""The rule language, and exact inference under its rules. `module.Rules` is the entry point.

Rules pass through four stages:

1. `parser` and `dimacs` turn text into the syntax trees of `syntax`.
2. `checker` resolves names against the outputs and checks the types of operands.
3. `program` groups the outputs that rules connect, and compiles each group into a block: `chain_block`, `span_block`,
   `circuit_block` or `unrolled_block`. A rule that is soft or reads inputs also becomes one of the `factors`.
4. On each call, `layout` flattens the logits, `context` encodes the inputs, the factors tabulate the violations, and
   `teacher` queries the blocks.

An *instance* of a rule binds each variable of its `forall` to a position. The *violation* of an instance is 1 − truth.
"""
