"""Figure helpers for `solve`, `discover` and `forecast`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.report.overwriting import get_figure_metadata

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL_HEIGHT = 2.8
_TITLE_LINE_HEIGHT = 0.2
_MAX_TITLE_LINE_LENGTH = 120


@contextmanager
def create_figure(
    path: PathLike, row_count: int, column_count: int, title: str, panel_width: float = 4.2
) -> Iterator[np.ndarray]:
    """Yield an array of axes `(row_count, column_count)`, then write the figure to `path`. Labels are not TeX."""
    import matplotlib
    from matplotlib.figure import Figure

    height = _PANEL_HEIGHT * row_count + _TITLE_LINE_HEIGHT * (2 + title.count("\n"))
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(panel_width * column_count, height), layout="constrained")
        figure.suptitle("\n".join(line[:_MAX_TITLE_LINE_LENGTH] for line in title.splitlines()))
        yield figure.subplots(row_count, column_count, squeeze=False)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(Path(path), dpi=100, metadata=get_figure_metadata(path))
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def plot_heatmap(
    axes: "Axes",
    axis_names: Sequence[str],
    coordinates: Sequence[np.ndarray],
    values: np.ndarray,
    title: str,
    *,
    limits: tuple[float | None, float | None] = (None, None),
    colormap: str | None = None,
) -> None:
    """Draw `values`, of shape `(horizontal, vertical)`, with a color bar that spans `limits`."""
    mesh = axes.pcolormesh(
        *coordinates, values.T, shading="nearest", rasterized=True, vmin=limits[0], vmax=limits[1], cmap=colormap
    )
    axes.figure.colorbar(mesh, ax=axes)
    axes.set(xlabel=axis_names[0], ylabel=axis_names[1], title=title)
