"""`discover`: read the measurements, and fit an equation to each field."""

from collections.abc import Sequence

import numpy as np

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_truncated
from foreknow.io.options import OPTION_NAMES, accept_read_options
from foreknow.physics.discovery.signal import close_gaps
from foreknow.physics.discovery.trajectory import PreparedTrajectory
from foreknow.runtime.threads import use_single_blas_thread
from foreknow.tasks.equation_discovery.config import EquationDiscoveryConfig
from foreknow.tasks.equation_discovery.dataset import build_symbol_names, read_discovery_dataset
from foreknow.tasks.equation_discovery.deterministic import find_deterministic_equations
from foreknow.tasks.equation_discovery.priors import EquationPriors
from foreknow.tasks.equation_discovery.result import Discovery
from foreknow.tasks.equation_discovery.stochastic import find_stochastic_equations

_MIN_SAMPLES = 12
_MIN_STOCHASTIC_SAMPLES = 2


def _run_discovery(data: Data, config: EquationDiscoveryConfig) -> Discovery:
    dataset = read_discovery_dataset(data, config)
    axis_names = [dataset.time, *config.space]
    symbols = build_symbol_names([*axis_names, *dataset.fields])
    axes = symbols[: len(axis_names)]
    fields = symbols[len(axis_names) :]
    result = Discovery(dict(zip(symbols, [*axis_names, *dataset.fields])))
    priors = EquationPriors.from_config(config, axes, fields)
    if dataset.time_encoding:
        result.notes.append(f"t is in {dataset.time_encoding.unit}. {format_option('time_unit')} changes that.")

    filled = [close_gaps(grid) for grid in dataset.grids]
    min_samples = _MIN_STOCHASTIC_SAMPLES if config.stochastic else _MIN_SAMPLES
    usable = [(grid, gap_mask) for grid, gap_mask in filled if min(grid.values.shape[1:]) >= min_samples]
    if not usable:
        counts = max((grid.values.shape[1:] for grid, _ in filled), key=min)
        sizes = format_truncated([f"{count} along {axis}" for count, axis in zip(counts, axis_names)])
        raise DataError(f"{dataset.name} has too few points: {sizes}, where each axis needs {min_samples} or more.")
    if len(usable) < len(filled):
        result.notes.append(f"{len(filled) - len(usable)} of {len(filled)} trajectories are too short to be used.")
    with use_single_blas_thread(), np.errstate(all="ignore"):
        if config.stochastic:
            find_stochastic_equations([grid for grid, _ in usable], fields, priors, result)
        else:
            trajectories = [PreparedTrajectory(grid, gap_mask, axes, fields) for grid, gap_mask in usable]
            find_deterministic_equations(trajectories, priors, config.order, result)
    return result


@accept_read_options
def discover(
    data: Data,
    time: str = "t",
    space: str | Sequence[str] = (),
    fields: str | Sequence[str] = (),
    *,
    terms: str | Sequence[str] = (),
    pin: str | Sequence[str] = (),
    order: int | None = None,
    stochastic: bool = False,
    trajectory: str | None = None,
    time_unit: str | None = None,
    layout: Sequence[str] = (),
    **options: object,
) -> Discovery:
    """Find the differential equations behind fields that were sampled in time, and on up to two spatial axes.

    Args:
        data: A long table, a file of arrays, a dict of arrays, or a list of files with one or more trajectories each.
        time: The column or array of times.
        space: The spatial axes.
        fields: The fields; by default every other numeric column or array.
        terms: Additional candidate terms, such as "u*u_xx" or "sin(t)".
        pin: Required terms: "u_xx", "u_t: u_xx", or with known coefficients "u_t = 0.1*u_xx".
        order: The order of the time derivative, 1 or 2. By default 2 is tried where 1 fails.
        stochastic: Whether to find a drift and a diffusion.
        trajectory: The column or axis that separates trajectories.
        time_unit: The unit of time for dates: "seconds", "minutes", "hours", "days" or "years".
        layout: The order of an array's axes, if their lengths are equal.
        options: The read options `encoding`, `sheet`, `decimal` and `date_order`.

    Returns:
        The equations, and each term with its 95% interval and its inclusion probability.

    Raises:
        ForeknowError: If an option or the data is invalid.

    Example:
        >>> import numpy as np, foreknow as fk
        >>> t = np.linspace(0, 4, 100)
        >>> fk.discover({"t": t, "x": 3 * np.exp(-0.5 * t)}).lines
        ['x_t = -0.5*x']
    """
    options |= {
        "time": time,
        "space": space,
        "fields": fields,
        "terms": terms,
        "pin": pin,
        "order": order,
        "stochastic": stochastic,
        "trajectory": trajectory,
        "time_unit": time_unit,
        "layout": layout,
    }
    return _run_discovery(data, EquationDiscoveryConfig.from_options(options, "discover", OPTION_NAMES))
