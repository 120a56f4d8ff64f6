"""Splits plain text into words."""

import re

SPACED_PUNCTUATION = re.compile(r"\s[.,;:!?](\s|$)")
"""Matches a punctuation mark that is a token by itself, as in text that is already tokenized."""
_ATTACHED_PUNCTUATION = re.compile(r"\w[,;!?](\s|$)")
_OPENING_PUNCTUATION = "\"'“‘«([{¿¡"
_CLOSING_PUNCTUATION = "\"'”’»)]}.,;:!?…"
_ABBREVIATION = re.compile(r"(\w\.)+|(Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Inc|Corp|Co|Ltd|vs|etc)\.")
_POSSESSIVE_SUFFIX = re.compile(r"['’]s", re.IGNORECASE)
_POSSESSIVE_NOUN = re.compile(rf"(.+)({_POSSESSIVE_SUFFIX.pattern})", re.IGNORECASE)
_CLOSING_TOKEN = re.compile(r"\.+|.")


def _split_punctuation(field: str) -> list[str]:
    """Split a run of non-space characters into opening punctuation, a word, a possessive and closing punctuation."""
    remainder = field.lstrip(_OPENING_PUNCTUATION)
    word = remainder.rstrip(_CLOSING_PUNCTUATION)
    if not any(map(str.isalnum, word)) or _POSSESSIVE_SUFFIX.fullmatch(field):
        return [field]
    if _ABBREVIATION.fullmatch(word_with_period := remainder[: len(word) + 1]):
        word = word_with_period
    possessive = _POSSESSIVE_NOUN.fullmatch(word)
    return [
        *field.removesuffix(remainder),
        *(possessive.groups() if possessive else [word]),
        *_CLOSING_TOKEN.findall(remainder.removeprefix(word)),
    ]


def split_words(text: str) -> list[str]:
    """Split at spaces, and separate punctuation from the ends of words unless the text is already tokenized.

    Example:
        >>> split_words("Dr. Lee's (new) car.")
        ['Dr.', 'Lee', "'s", '(', 'new', ')', 'car', '.']
    """
    if SPACED_PUNCTUATION.search(text) and not _ATTACHED_PUNCTUATION.search(text):
        return text.split()
    return [word for field in text.split() for word in _split_punctuation(field)]
