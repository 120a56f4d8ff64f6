"""The input of `discover`: gridded trajectories from one or more files, and a symbol for each name."""

import re
from collections.abc import Sequence

import numpy as np

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_truncated
from foreknow.io.arrays import shorten_name
from foreknow.io.examples import list_sources
from foreknow.io.grids import Grids, read_grids
from foreknow.physics.language.scope import FUNCTIONS
from foreknow.tasks.equation_discovery.config import EquationDiscoveryConfig

_MAX_FIELDS = 12
_MIN_RELATIVE_RANGE = 1e-12
_UNIT_SUFFIX = re.compile(r"\s*[(\[].*[)\]]$")


def build_symbol_names(names: Sequence[str]) -> list[str]:
    """Return a distinct identifier of the equation language for each name. The first name is time, and becomes t."""
    symbols = ["t"]
    for name in names[1:]:
        symbol = re.sub(r"\W+", "_", _UNIT_SUFFIX.sub("", name)).strip("_")
        if not symbol[:1].isalpha():
            symbol = f"u{symbol}"
        if shorten_name(symbol) not in (*names, *symbols):
            symbol = shorten_name(symbol)
        while symbol in (*symbols, *FUNCTIONS, "noise", "pi") or symbol.rpartition("_")[0] in symbols[1:]:
            symbol = symbol.replace("_", "") + "1"
        symbols.append(symbol)
    return symbols


def _check_fields(dataset: Grids) -> None:
    if len(dataset.fields) > _MAX_FIELDS:
        raise DataError(
            f"{dataset.name} has {len(dataset.fields)} fields. Choose up to {_MAX_FIELDS} with "
            f"{format_option('fields')}."
        )
    for index, name in enumerate(dataset.fields):
        minimum = np.fmin.reduce([np.fmin.reduce(grid.values[index], axis=None) for grid in dataset.grids])
        maximum = np.fmax.reduce([np.fmax.reduce(grid.values[index], axis=None) for grid in dataset.grids])
        if not maximum - minimum > _MIN_RELATIVE_RANGE * max(abs(minimum), abs(maximum)):
            raise DataError(
                f"The field {name!r} in {dataset.name} is constant or empty, so it satisfies any equation. "
                f"Choose the fields that vary with {format_option('fields')}."
            )


def read_discovery_dataset(data: Data, config: EquationDiscoveryConfig) -> Grids:
    """Read every source in `data`. They must have the same fields, and each field must vary."""

    def read_source(source: Data, time_unit: str | None) -> Grids:
        axes = [config.time, *config.space]
        return read_grids(source, axes, config.fields, config.trajectory, time_unit, config.layout)

    first_source, *other_sources = list_sources(data)
    dataset = read_source(first_source, config.time_unit)
    for source in other_sources:
        # Each file would otherwise choose a unit from its own sampling interval.
        other = read_source(source, dataset.time_encoding.unit if dataset.time_encoding else config.time_unit)
        if bool(other.time_encoding) != bool(dataset.time_encoding):
            raise DataError(f"{dataset.name} and {other.name} must both have dates or both have numbers as times.")
        if other.fields != dataset.fields:
            raise DataError(
                f"{other.name} has the fields {format_truncated(other.fields)}, and {dataset.name} "
                f"{format_truncated(dataset.fields)}."
            )
        dataset.grids += other.grids
    _check_fields(dataset)
    return dataset
