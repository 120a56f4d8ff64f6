"""The evidence for an answer as a figure: entities from left to right, by their distance from the question."""

import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.report.overwriting import get_figure_metadata

type Record = Mapping[str, Any]
"""A result of `ask`, one of its answers, or one item of an answer's evidence."""
type Point = tuple[float, float]

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_DRAWN_ANSWERS = 12
_MAX_LABELS_PER_EDGE = 2
_HOP_WIDTH_INCHES = 3.4
_ROW_HEIGHT_INCHES = 0.75
_DOTS_PER_INCH = 130
_NODE_LABEL_WIDTH = 22
_EDGE_LABEL_WIDTH = 24
_TITLE_WIDTH_PER_HOP = 36
_REASON_WIDTH = 60
_EDGE_LABEL_POSITION = 0.52
_FACT_COLOR = "#1d4ed8"
_PASSAGE_COLOR = "#b45309"
_BORDER_COLOR = "#6b7280"
_TOPIC_FILL = "#dbeafe"
_INTERMEDIATE_FILL = "#f3f4f6"
_ANSWER_FILL = "#dcfce7"


class _EvidenceNode(NamedTuple):
    hop: int
    entity: str


def _wrap_text(text: str, width: int, max_lines: int = 2) -> str:
    return textwrap.fill(text, width, max_lines=max_lines, placeholder=" …")


def _format_edge_label(item: Record) -> str:
    if "fact" not in item:
        return f"“{item['document']}”"
    subject, relation, _ = item["fact"]
    return f"{relation} →" if subject == item["from"] else f"← {relation}"


def _collect_edges(answers: Iterable[Record]) -> dict[tuple[_EvidenceNode, _EvidenceNode], dict[str, Record]]:
    """Return the evidence items between each pair of nodes, by their label."""
    edges: dict[tuple[_EvidenceNode, _EvidenceNode], dict[str, Record]] = defaultdict(dict)
    for answer in answers:
        for item in answer["evidence"]:
            source = _EvidenceNode(item["hop"] - 1, item["from"])
            edges[source, _EvidenceNode(item["hop"], item["to"])].setdefault(_format_edge_label(item), item)
    return edges


def _compute_layout(nodes: Iterable[_EvidenceNode]) -> tuple[dict[_EvidenceNode, Point], int]:
    """Spread the nodes of each hop evenly over a column. Return their positions and the number of rows."""
    columns: dict[int, list[_EvidenceNode]] = defaultdict(list)
    for node in dict.fromkeys(nodes):
        columns[node.hop].append(node)
    row_count = max(map(len, columns.values()), default=1)
    positions: dict[_EvidenceNode, Point] = {
        node: (hop, (row + 0.5) * row_count / len(column))
        for hop, column in columns.items()
        for row, node in enumerate(column)
    }
    return positions, row_count


def _draw_label(axes: Axes, position: Point, text: str, fill: str, size: float = 9, color: str = "black") -> None:
    box = {"boxstyle": "round,pad=0.3", "facecolor": fill, "edgecolor": "none" if fill == "white" else _BORDER_COLOR}
    axes.text(*position, text, ha="center", va="center", parse_math=False, bbox=box, size=size, color=color)


def _draw_edge(axes: Axes, start: Point, end: Point, items: Mapping[str, Record]) -> None:
    """Facts are solid and passages dashed. The width shows the edge's fraction of an answer's probability."""
    is_fact = any("fact" in item for item in items.values())
    color = _FACT_COLOR if is_fact else _PASSAGE_COLOR
    fraction = min(1, sum(item["share"] for item in items.values()))
    axes.plot(*zip(start, end), "-" if is_fact else "--", color=color, linewidth=0.8 + 2 * fraction)
    label = "\n".join(_wrap_text(text, _EDGE_LABEL_WIDTH, 1) for text in list(items)[:_MAX_LABELS_PER_EDGE])
    position = (start[0] + _EDGE_LABEL_POSITION, start[1] + _EDGE_LABEL_POSITION * (end[1] - start[1]))
    _draw_label(axes, position, label, "white", size=7.5, color=color)


def _build_figure(result: Record) -> Figure:
    answers: Sequence[Record] = result["answers"][:MAX_DRAWN_ANSWERS]
    edges = _collect_edges(answers)
    positions, row_count = _compute_layout(node for edge in edges for node in edge)
    hop_count = max((node.hop for node in positions), default=1)
    size = (_HOP_WIDTH_INCHES * (hop_count + 0.8), _ROW_HEIGHT_INCHES * row_count + 1.1)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-0.4, hop_count + 0.4), ylim=(row_count, 0))
    axes.axis("off")
    title = result["question"]
    if len(answers) < len(result["answers"]):
        title += f" (the best {len(answers)} of {len(result['answers'])} answers)"
    axes.set_title(_wrap_text(title, _TITLE_WIDTH_PER_HOP * (hop_count + 1)), parse_math=False)

    for (source, target), items in edges.items():
        _draw_edge(axes, positions[source], positions[target], items)
    probabilities = {answer["answer"]: answer["probability"] for answer in answers}
    sources = {source for source, _ in edges}
    for node, position in positions.items():
        name = _wrap_text(node.entity, _NODE_LABEL_WIDTH)
        if node not in sources and node.entity in probabilities:
            _draw_label(axes, position, f"{name}\np = {probabilities[node.entity]:.2f}", _ANSWER_FILL)
        else:
            _draw_label(axes, position, name, _INTERMEDIATE_FILL if node.hop else _TOPIC_FILL)
    if not answers:
        _draw_label(axes, (0.5, 0.5), _wrap_text(result["reason"], _REASON_WIDTH, 4), "white", size=10)
    return figure


def draw_evidence(result: Record, path: PathLike) -> None:
    """Draw the facts and passages that lead from a question's entities to its answers.

    Args:
        result: What an `answer` model's `ask` returned.
        path: The file to write, ending in .png, .svg or .pdf.

    Example:
        >>> import tempfile, foreknow as fk
        >>> result = {"question": "Who wrote Emma?", "answers": [], "reason": "No entity is named 'Emma'."}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fk.draw_evidence(result, f"{directory}/evidence.svg")
    """
    if Path(path).suffix.lower() not in FIGURE_SUFFIXES:
        raise DataError(f"The figure's path must end in one of {', '.join(FIGURE_SUFFIXES)}, got {str(path)!r}.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            _build_figure(result).savefig(path, dpi=_DOTS_PER_INCH, metadata=get_figure_metadata(path))
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
