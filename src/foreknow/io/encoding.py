"""The character encoding of a file: UTF-8 if it is valid, else the requested one, else chardet's confident answer."""

import codecs
import re
from io import BufferedIOBase

from foreknow.errors import DataError, format_option

_BLOCK_SIZE = 1 << 15
_MAX_SAMPLE_SIZE = 1 << 16
_CONTEXT_SIZE = 256
_MAX_NUL_FRACTION = 0.2
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_DEFAULT_LEGACY_ENCODING = "cp1252"
_CANDIDATES = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp874", "cp850", "mac-roman", "iso8859-2", "koi8-r"),
    *(f"cp{code_page}" for code_page in range(1250, 1258)),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
_LETTER = "A-Za-zÀ-ÖØ-öø-ÿŠšŒœŽžŸ"
_MOJIBAKE = re.compile(
    # What other encodings look like in Windows-1252: a symbol inside a word, an accented capital after a lower-case
    # letter, a word without an ASCII letter, and a two-byte sequence of UTF-8.
    rf"[{_LETTER}][ƒ†‡ˆ‰‹˜›¡-©¬¯±³¶¸¹¼-¿][{_LETTER}]|[a-z][À-ÖØ-ÞŠŒŽŸ]|[a-z]{{3}}[³¹¿]|\b[À-ÖØ-öø-ÿ]{{2,}}\b|[ÂÃ][¡-¿]"
)


def _has_wide_characters(sample: bytes) -> bool:
    """Return whether `sample` could be UTF-16 or UTF-32. A few NUL bytes also occur in exports with fixed widths."""
    return sample.startswith(_BYTE_ORDER_MARKS) or sample.count(0) > _MAX_NUL_FRACTION * len(sample)


def _read_sample(file: BufferedIOBase) -> bytes:
    """Return the start of the file and its first lines that are not ASCII, which may be far into it."""
    block = file.read(_BLOCK_SIZE)
    if _has_wide_characters(block):
        return block
    context = block[:_CONTEXT_SIZE].splitlines(keepends=True)
    sample = bytearray().join(line for line in context if line.isascii())
    while block and len(sample) < _MAX_SAMPLE_SIZE:
        if not block.isascii():
            block += file.readline(_MAX_SAMPLE_SIZE)
            sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
        block = file.read(_BLOCK_SIZE)
    return bytes(sample)


def _is_utf8(sample: bytes) -> bool:
    try:
        codecs.utf_8_decode(sample, "strict", len(sample) < _MAX_SAMPLE_SIZE)
    except UnicodeDecodeError:
        return False
    return not _has_wide_characters(sample)


def detect_encoding(file: BufferedIOBase, name: str, requested: str | None) -> str:
    """Return the codec of `file`, which is called `name` in messages.

    `requested` does not override valid UTF-8 or a byte order mark, because one job reads several files: its rules may
    be in UTF-8 while its table is not.

    Raises:
        DataError: If the file is binary, or two encodings that give different texts are about equally probable.
    """
    sample = _read_sample(file)
    if _is_utf8(sample):
        return requested if requested and b"\x1b" in sample and sample.isascii() else "utf-8-sig"
    if requested and not sample.startswith(_BYTE_ORDER_MARKS):
        return requested
    import chardet

    results = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_CANDIDATES, no_match_encoding=None, compat_names=False
    )
    readings: dict[str, tuple[str, float]] = {}
    for result in results:
        if encoding := result["encoding"]:
            readings.setdefault(sample.decode(encoding, "replace"), (encoding, result["confidence"]))
    if not readings:
        raise DataError(
            f"{name} is not a text file. Save it as UTF-8, or name its encoding with {format_option('encoding')}."
        )
    (text, (encoding, confidence)), *alternatives = readings.items()
    if text == sample.decode(_DEFAULT_LEGACY_ENCODING, "replace") and not _MOJIBAKE.search(text):
        return _DEFAULT_LEGACY_ENCODING
    # chardet's confidences are comparable only with each other. The fewer bytes they rest on, the larger the lead
    # that is required.
    required_ratio = 1 + 1 / max(1, sum(byte > 0x7F for byte in sample))
    if not alternatives or confidence > required_ratio * alternatives[0][1][1]:
        return encoding
    choices = [
        f"{codec} ({word[0]!r})"
        for reading, (codec, _) in list(readings.items())[:3]
        if (word := re.search(r"\w{0,12}[^\0-\x7f]+\w{0,12}", reading))
    ]
    raise DataError(
        f"{name} is not UTF-8, and its encoding is uncertain: it could be {' or '.join(choices)}. Name the encoding "
        f"with {format_option('encoding')}, or save the file as UTF-8."
    )
