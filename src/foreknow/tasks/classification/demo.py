"""The demo's data and knowledge: scikit-learn's handwritten digits, and rules of arithmetic."""

from typing import Any

import numpy as np

RULES = """\
exactly 1 of (zero, one, two, three, four, five, six, seven, eight, nine)
even <-> zero or two or four or six or eight
odd <-> not even
prime <-> two or three or five or seven
large <-> five or six or seven or eight or nine
"""
TRAINING_ROW_COUNT = 100
TEST_ROW_COUNT = 600
OPTIONS: dict[str, Any] = {"epochs": 40, "holdout": 0}
"""A short schedule with no validation stage, the same with and without the rules."""
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGITS_BY_PROPERTY = {"odd": (1, 3, 5, 7, 9), "even": (0, 2, 4, 6, 8), "prime": (2, 3, 5, 7), "large": (5, 6, 7, 8, 9)}


def load_digit_rows() -> tuple[list[dict[str, object]], list[dict[str, object]]]:
    """Return training and test rows of 64 pixels, each labelled with its digit and that digit's properties."""
    from sklearn.datasets import load_digits

    images, digits = load_digits(return_X_y=True)
    rows = []
    for index in np.random.default_rng(0).permutation(len(digits))[: TRAINING_ROW_COUNT + TEST_ROW_COUNT]:
        digit = int(digits[index])
        properties = [name for name, members in _DIGITS_BY_PROPERTY.items() if digit in members]
        pixels = {f"pixel{pixel_index}": value for pixel_index, value in enumerate(images[index].tolist())}
        rows.append(pixels | {"labels": [_DIGIT_NAMES[digit], *properties]})
    return rows[:TRAINING_ROW_COUNT], rows[TRAINING_ROW_COUNT:]
