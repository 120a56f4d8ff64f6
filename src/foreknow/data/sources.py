"""The types of the inputs that callers pass."""

import os
from typing import Any

type PathLike = str | os.PathLike[str]
type Data = Any
"""A path, a DataFrame, a list of dicts or texts, or any other input that a task's page in the manual lists."""
type Knowledge = Any
"""The path of a file of rules or equations, its text, or its parsed source."""
