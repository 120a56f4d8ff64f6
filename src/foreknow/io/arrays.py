"""Named arrays from MATLAB, NumPy, HDF5 and NetCDF files. Nothing is unpickled."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from foreknow.data.sources import Data, PathLike
from foreknow.errors import DataError, format_suggestion, format_truncated
from foreknow.io.examples import is_path
from foreknow.io.extras import import_extra
from foreknow.io.text import get_suffix

ARRAY_SUFFIXES = (".mat", ".npz", ".nc", ".nc4", ".cdf", ".h5", ".hdf5")
_NUMBER_AND_TIME_KINDS = "fiucmM"
_MAX_RELATIVE_IMAGINARY_PART = 1e-3

type DimensionNames = dict[str, tuple[str, ...]]


def shorten_name(name: str) -> str:
    """Return `u` for the MATLAB-style names `uu` and `usol`, and any other name unchanged."""
    return name[0] if re.fullmatch(r"([A-Za-z])(\1|_?sol)", name) else name


def _normalize_time_name(name: str) -> str:
    return "t" if name.lower() in ("time", "times") else name


@dataclass
class NamedArrays:
    """The numeric arrays of one source, by name."""

    name: str
    values: dict[str, np.ndarray]
    dimensions: DimensionNames = field(default_factory=dict)
    """The names of each array's axes, where the file has them."""

    def find_name(self, name: str) -> str:
        """Return the array name that matches `name` exactly, in any letter case or as a short name.

        `t` also matches `time`. `T`, which is usually a temperature, and `t` never match each other.
        """
        candidates = [candidate for candidate in self.values if {candidate, name} != {"t", "T"}]
        for key in (str, str.casefold, shorten_name, _normalize_time_name):
            if len(matches := [candidate for candidate in candidates if key(candidate) == key(name)]) == 1:
                return matches[0]
        shapes = [f"{array_name} {array.shape}" for array_name, array in self.values.items()]
        suggestion = format_suggestion(name, self.values, 0.5)
        raise DataError(f"{self.name} has no array {name!r}. It has: {format_truncated(shapes, 12)}.{suggestion}")

    def get_real_array(self, name: str) -> np.ndarray:
        """Return the array as floats. An imaginary part at the level of rounding error is dropped."""
        array = self.values[name]
        if np.iscomplexobj(array) and np.nanmax(abs(array.imag)) > _MAX_RELATIVE_IMAGINARY_PART * np.nanmax(
            abs(array.real)
        ):
            raise DataError(f"{name!r} in {self.name} is complex. Save its real and imaginary parts as two fields.")
        if array.dtype.kind in "mM":
            raise DataError(f"{name!r} in {self.name} holds dates, so it can only be the time.")
        if np.isinf(array := np.asarray(array.real, dtype=float)).any():
            raise DataError(f"{name!r} in {self.name} holds infinite values. Mark a gap with NaN.")
        return array


def is_array_source(data: Data) -> bool:
    """Return whether `data` is an array file, or a dict whose values are not the columns of one table."""
    if isinstance(data, Mapping):
        shapes = {np.shape(value) for value in data.values()}
        return len(shapes) > 1 or any(len(shape) > 1 for shape in shapes)
    return is_path(data) and get_suffix(data) in ARRAY_SUFFIXES


def _unpack_variable(values: ArrayLike, attributes: Mapping[str, Any]) -> np.ndarray:
    """Apply the NetCDF conventions: replace fill values with NaN, and apply `scale_factor` and `add_offset`."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiu":
        return array
    fill_values = [np.ravel(attributes[key])[0] for key in ("_FillValue", "missing_value") if key in attributes]
    unpacked = array * attributes.get("scale_factor", 1.0) + attributes.get("add_offset", 0.0)
    return np.where(np.isin(array, fill_values), np.nan, unpacked)


def _read_matlab(path: PathLike) -> dict[str, object]:
    """Read a MATLAB file older than version 7.3. The fields of structs become top-level entries."""
    from scipy.io import loadmat

    variables = loadmat(path, simplify_cells=True)
    structs = [value for value in variables.values() if isinstance(value, dict)]
    return variables | {name: value for struct in structs for name, value in struct.items()}


def _read_hdf5(path: PathLike) -> dict[str, object]:
    h5py = import_extra("h5py", "formats", f"Reading {path}")
    with h5py.File(path) as file:
        datasets = {name: item[()] for name, item in file.items() if isinstance(item, h5py.Dataset)}
    if get_suffix(path) == ".mat":  # MATLAB stores arrays in column-major order.
        return {name: np.transpose(value) for name, value in datasets.items()}
    return datasets


def _read_netcdf(path: PathLike, is_classic: bool) -> tuple[dict[str, object], DimensionNames]:
    from scipy.io import netcdf_file

    if is_classic:
        file = netcdf_file(path, mmap=False)
    else:
        file = import_extra("h5netcdf", "formats", f"Reading {path}").File(path)
    values: dict[str, object] = {}
    dimensions = {}
    with file:
        for name, variable in file.variables.items():
            values[name] = _unpack_variable(variable[...], variable._attributes if is_classic else variable.attrs)
            dimensions[name] = tuple(variable.dimensions)
    return values, dimensions


def _read_file(path: PathLike) -> tuple[dict[str, object], DimensionNames]:
    with open(path, "rb") as file:
        signature = file.read(16)
    suffix = get_suffix(path)
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive), {}
    if suffix == ".mat" and not signature.startswith(b"MATLAB 7.3"):
        return _read_matlab(path), {}
    if suffix in (".mat", ".h5", ".hdf5"):
        return _read_hdf5(path), {}
    return _read_netcdf(path, is_classic=signature.startswith(b"CDF"))


def read_arrays(data: Data) -> NamedArrays:
    """Read a file or a dict, dropping dimensions of length 1 and entries that are not numeric arrays."""
    from scipy.io.matlab import MatReadError

    try:
        values, dimensions = _read_file(data) if is_path(data) else (data, {})
    except DataError:
        raise
    except (OSError, ValueError, TypeError, EOFError, IndexError, BadZipFile, MatReadError, zlib.error) as error:
        raise DataError(f"Cannot read {data}: {getattr(error, 'strerror', None) or error}") from None
    arrays = NamedArrays(str(data) if is_path(data) else "The data", {})
    for name, value in values.items():
        if not isinstance(value, np.ndarray | list):
            continue
        array = np.asarray(value)
        if array.dtype.kind in _NUMBER_AND_TIME_KINDS and array.size > 1:
            arrays.values[str(name)] = array.squeeze()
            if name in dimensions:
                arrays.dimensions[name] = tuple(axis for axis, size in zip(dimensions[name], array.shape) if size > 1)
    return arrays
