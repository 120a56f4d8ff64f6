"""Finds the corresponding tokens of the items of numbered and bulleted lists, for the rule input `list_place`."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MIN_ITEM_COUNT = 3
_BULLETS = ("-", "--", "–", "•", "*")
_ITEM_NUMBER = re.compile(r"([0-9]{1,3})([.)])?")


class _ListItem(NamedTuple):
    sentence_index: int
    start: int
    stop: int
    number: int
    """The item's number, or 0 for a bullet."""


def _find_items(sentence_index: int, tokens: Sequence[str]) -> Iterator[_ListItem]:
    """Yield the items of a sentence. Each extends from its marker to the start of the next item's text."""
    markers = [(1, 0)] if tokens and tokens[0] in _BULLETS else []
    for index, token in enumerate(tokens[:-1]):
        if match := _ITEM_NUMBER.fullmatch(token):
            number, delimiter = match.groups()
            if delimiter:
                markers.append((index + 1, int(number)))
            elif tokens[index + 1] in (".", ")"):
                markers.append((index + 2, int(number)))
    markers = [(start, number) for start, number in markers if start < len(tokens)]
    stops = [*(start for start, _ in markers[1:]), len(tokens)]
    for (start, number), stop in zip(markers, stops):
        yield _ListItem(sentence_index, start, stop, number)


def _is_continuation(previous: _ListItem, item: _ListItem) -> bool:
    """Return whether `item` is adjacent to `previous`, and repeats or increments its number."""
    number_steps = (0, 1) if item.number and previous.number else (0,)
    return item.sentence_index - previous.sentence_index <= 1 and item.number - previous.number in number_steps


def find_list_positions(sentences: Sequence[list[str]], document_index: int) -> list[list[str]]:
    """Return, for each token of a document, an identifier of its position in a list, or "" if it has none.

    A list has at least three items. Punctuation divides an item into blocks. The first token of a block, if it is
    capitalized, has the same identifier as that of the same block in the list's other items.
    """
    lists: list[list[_ListItem]] = []
    for sentence_index, tokens in enumerate(sentences):
        for item in _find_items(sentence_index, tokens):
            if not lists or not _is_continuation(lists[-1][-1], item):
                lists.append([])
            lists[-1].append(item)
    positions = [[""] * len(tokens) for tokens in sentences]
    for list_index, items in enumerate(lists):
        if len(items) < _MIN_ITEM_COUNT:
            continue
        for item in items:
            block_index = 0
            is_block_start = True
            for token_index in range(item.start, item.stop):
                token = sentences[item.sentence_index][token_index]
                if is_block_start and token[:1].isupper():
                    positions[item.sentence_index][token_index] = f"{document_index}:{list_index}:{block_index}"
                is_block_start = not any(map(str.isalnum, token))
                if is_block_start:
                    block_index += 1
    return positions
