"""Exports a graph's embeddings as a table or as NumPy arrays."""

import re
import zipfile
from pathlib import Path

import numpy as np

from foreknow.data.cells import escape_spreadsheet_formula
from foreknow.data.facts import Facts
from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.report.overwriting import check_replaceable
from foreknow.serialization.directory import wrap_errors

_ARRAY_NAMES = ("entities", "entity_vectors", "relations", "relation_vectors", "inverse_vectors")


def _format_cell(name: str) -> str:
    """Quote a name that contains any common separator, since a spreadsheet may split at another one than ours."""
    text = escape_spreadsheet_formula(name)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _format_header(width: int, separator: str) -> str:
    return separator.join(["entity", *(f"x{index}" for index in range(width))]) + "\r\n"


def _is_export(path: Path) -> bool:
    """Return whether the file has exactly the arrays or the header that `write_vectors` writes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == [f"{name}.npy" for name in _ARRAY_NAMES]
    with path.open(encoding="latin-1", newline="") as file:
        header = file.readline()
    return any(header == _format_header(max(header.count(separator), 1), separator) for separator in ",\t")


def write_vectors(path: PathLike, facts: Facts, entities: np.ndarray, relations: np.ndarray, overwrite: bool) -> None:
    """Write vectors of shape `(entities, width)` and `(2 * relations, width)`, with the inverse relations last."""
    if (suffix := str(path).lower()[-4:]) not in (".npz", ".csv", ".tsv"):
        raise DataError(f"Vectors go to a file that ends in .npz, .csv or .tsv, not to {path}.")
    check_replaceable(path, overwrite, _is_export)
    with wrap_errors(f"write {path}"):
        if suffix == ".npz":
            arrays = [np.array(facts.entities), entities, np.array(facts.relations), *np.split(relations, 2)]
            with open(path, "wb") as archive:
                np.savez(archive, allow_pickle=False, **dict(zip(_ARRAY_NAMES, arrays)))
            return
        with open(path, "w", encoding="utf-8", newline="") as file:
            separator = "," if suffix == ".csv" else "\t"
            file.write(_format_header(entities.shape[1], separator))
            for name, row in zip(facts.entities, entities):
                file.write(separator.join([_format_cell(name), *(f"{x:.7g}" for x in row.tolist())]) + "\r\n")
