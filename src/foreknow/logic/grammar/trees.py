"""Parse trees, and the Penn Treebank's brackets."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foreknow.errors import DataError
from foreknow.logic.grammar.notation import Production, Terminal

_MAX_DEPTH = 200


class Tree(NamedTuple):
    """A parse tree. `str` gives Penn Treebank brackets, and the methods are named as in NLTK."""

    label: str
    children: list["Tree | str"]

    def leaves(self) -> list[str]:
        return [part for part in self._walk() if type(part) is str]

    def _walk(self) -> Iterator["Tree | str | None"]:
        """Yield the nodes and leaves in preorder, and None after the last child of each node."""
        stack: list[Tree | str | None] = [self]
        while stack:
            yield (part := stack.pop())
            stack += [None, *reversed(part.children)] if isinstance(part, Tree) else []

    def replace_leaves(self, tokens: Sequence[str]) -> "Tree":
        """Replace the leaves by `tokens`, in place, and return the tree."""
        remaining_tokens = iter(tokens)
        stack = [(self, 0)]
        while stack:
            node, index = stack.pop()
            if index + 1 < len(node.children):
                stack.append((node, index + 1))
            if isinstance(child := node.children[index], Tree):
                stack.append((child, 0))
            else:
                node.children[index] = next(remaining_tokens)
        return self

    def productions(self) -> Iterator[Production]:
        for node in (part for part in self._walk() if isinstance(part, Tree)):
            yield Production(node.label, tuple(c.label if isinstance(c, Tree) else Terminal(c) for c in node.children))

    def __str__(self) -> str:
        tokens = []
        for part in self._walk():
            if isinstance(part, Tree):
                tokens.append(f" ({part.label}")
            else:
                tokens.append(")" if part is None else f" {part}")
        return "".join(tokens).removeprefix(" ")


def read_trees(text: str, name: str) -> Iterator[Tree]:
    """A bracket with no label, as the treebank puts around a sentence, is ROOT."""
    stack: list[Tree] = []
    tree_offset = 0
    for match in re.finditer(r"\(\s*([^\s()]*)|(\))|[^\s()]+", text):
        if match[1] is not None and len(stack) < _MAX_DEPTH:
            tree_offset = tree_offset if stack else match.start()
            stack.append(Tree(match[1] or "ROOT", []))
        elif not stack or match[1] is not None or (match[2] and not stack[-1].children):
            problem = (
                f"a tree nests more than {_MAX_DEPTH} deep" if match[1] is not None else f"unexpected {match[0][:20]!r}"
            )
            raise DataError(f"{name}, line {text.count(chr(10), 0, match.start()) + 1}: {problem}.")
        elif not match[2]:
            stack[-1].children.append(match[0])
        elif len(stack) > 1:
            stack[-2].children.append(stack.pop())
        else:
            yield stack.pop()
    if stack:
        raise DataError(
            f"{name}, line {text.count(chr(10), 0, tree_offset) + 1}: this tree's brackets are never closed."
        )
