"""Lists and objects that were written into table cells as text by `json`, pandas or NumPy."""

import ast
import json
import re
import warnings
from contextlib import suppress

from foreknow.data.cells import is_list, to_text
from foreknow.errors import RowError

_LITERAL = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++(?:\.\d*+)?|None|nan|\.\.\."""
_ITEM = re.compile(rf"np\.\w+\(({_LITERAL})\)|({_LITERAL})")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]")
_MISSING_ITEMS = ("None", "nan")


def _parse_literal(text: str) -> object:
    """Return the value of a Python literal, or `text` if it is not one. No code is executed."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        return ast.literal_eval(text)
    return text


def _parse_item(item: str) -> object:
    if item[0] in "'\"":
        return _parse_literal(item) if "\\" in item else item[1:-1]
    return None if item in _MISSING_ITEMS else item.removesuffix(".0").removesuffix(".")


def parse_structured_cell(cell: object, location: str) -> object:
    """Return the list or object that `cell` spells, or `cell` itself if it spells none.

    NumPy separates items by spaces, so flat lists are tokenized here: as a Python literal, `['a' 'b']` is `['ab']`.
    """
    if not isinstance(cell, str) or (text := cell.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if not _FLAT_LIST.fullmatch(text):
        return value if isinstance(value := _parse_literal(text), list | dict) else cell
    items = [wrapped or unwrapped for wrapped, unwrapped in _ITEM.findall(text)]
    if items == ["..."]:
        return cell
    if "..." in items:
        raise RowError(
            f"{location}: the list {text!r:.60} was abbreviated with '...' when it was saved, so items are missing. "
            "Save the table as JSON Lines or Parquet."
        )
    return list(map(_parse_item, items))


def split_token_cell(cell: object, location: str) -> list[str]:
    """Return the items of a list, of a list written as text, or of whitespace-separated text."""
    value = parse_structured_cell(cell, location)
    return [to_text(item) for item in value] if is_list(value) else to_text(cell).split()  # type: ignore[attr-defined]
