"""The domain of a problem: a box, of which two axes may be restricted to a disc."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

Site = tuple[tuple[str, float], ...]
"""The `(axis, value)` pairs at which a field is evaluated. It is empty for the whole domain."""
BOUNDARY: Site = (("boundary", 0.0),)
_ENDPOINT_TOLERANCE = 1e-9
Points = dict[str, Any]
"""Maps each axis name to an array of coordinates."""


@dataclass(frozen=True)
class Domain:
    bounds: dict[str, tuple[float, float]]
    disc: tuple[str, ...] = ()
    """The two axes that are restricted to the disc inscribed in their bounds."""
    periodic: tuple[str, ...] = ()

    def get_length(self, axis: str) -> float:
        return self.bounds[axis][1] - self.bounds[axis][0]

    def normalize(self, axis: str, value: Any) -> Any:
        """Map a coordinate on `axis` linearly to [−1, 1]."""
        return 2 * (value - self.bounds[axis][0]) / self.get_length(axis) - 1

    def slice_axis(self, axis: str, low: float, high: float) -> "Domain":
        """Return a copy whose `axis` spans `[low, high]`."""
        return replace(self, bounds=self.bounds | {axis: (low, high)})

    @property
    def disc_envelope(self) -> sp.Expr:
        """An expression that is 1 at the center of the disc and 0 on its boundary."""
        return 1 - sum(self.normalize(axis, sp.Symbol(axis)) ** 2 for axis in self.disc)

    def find_endpoint(self, axis: str, value: float) -> int | None:
        """Return 0 if `value` is the lower bound of `axis`, 1 if it is the upper bound, and otherwise None."""
        return next(
            (index for index in (0, 1) if abs(self.normalize(axis, value) + 1 - 2 * index) < _ENDPOINT_TOLERANCE), None
        )

    def sample(self, count: int, rng: np.random.Generator, site: Site = (), edge_fraction: float = 0.0) -> Points:
        """Draw a Latin hypercube on the axes that `site` leaves free, with `edge_fraction` of it denser near the
        bounds.
        """
        normalized = {axis: (rng.permutation(count) + rng.random(count)) / count for axis in self.bounds}
        for axis, unit in normalized.items():
            if axis not in self.periodic and axis not in self.disc[1:]:
                edge = slice(round(edge_fraction * count))
                unit[edge] = np.sin(np.pi / 2 * unit[edge]) ** 2
        fixed = dict(site)
        if self.disc:
            first, second = self.disc
            radius = 1 if site == BOUNDARY else np.sqrt(normalized[first])
            angle = 2 * np.pi * normalized[second]
            if fixed_disc_axes := [axis for axis in self.disc if axis in fixed]:
                chord = np.sqrt(max(1 - self.normalize(fixed_disc_axes[0], fixed[fixed_disc_axes[0]]) ** 2, 0))
                normalized[first] = normalized[second] = 0.5 + chord * (normalized[first] - 0.5)
            else:
                normalized[first] = (1 + radius * np.cos(angle)) / 2
                normalized[second] = (1 + radius * np.sin(angle)) / 2
        return {
            axis: np.full(count, fixed[axis]) if axis in fixed else low + self.get_length(axis) * normalized[axis]
            for axis, (low, _) in self.bounds.items()
        }

    def is_outside(self, points: Mapping[str, Any], tolerance: float = 1e-6) -> np.ndarray:
        """Return a mask of the points that are outside by more than `tolerance`. Axes missing from `points` are
        ignored.
        """
        normalized = {axis: self.normalize(axis, np.asarray(points[axis])) for axis in self.bounds if axis in points}
        violations = [~(abs(unit) <= 1 + tolerance) for unit in normalized.values()]
        if self.disc and all(axis in normalized for axis in self.disc):
            violations.append(np.hypot(*(normalized[axis] for axis in self.disc)) > 1 + 100 * tolerance)
        return np.any(violations, axis=0)

    def __str__(self) -> str:
        ranges = ", ".join(f"{axis} from {low:g} to {high:g}" for axis, (low, high) in self.bounds.items())
        return ranges + (f", with {' and '.join(self.disc)} in a disc" if self.disc else "")


def select_points(points: Points, indices: ArrayLike | slice) -> Points:
    return {name: values[indices] for name, values in points.items()}


def concatenate_points(*parts: Points) -> Points:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def count_points(points: Points) -> int:
    return len(next(iter(points.values())))
