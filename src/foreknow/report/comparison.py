"""A comparison as plain text, and as one self-contained HTML page."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foreknow.data.sources import PathLike
from foreknow.errors import DataError, format_count, format_truncated
from foreknow.evaluation.comparison import Comparison
from foreknow.report.overwriting import SIGNATURE
from foreknow.report.text import format_rule_entry, format_table

type Answer = str | Sequence[str] | Mapping[str, str]
"""A class, a list of labels or tags, or a class for each output."""

MAX_PRINTED_EXAMPLES = 3
MAX_PRINTED_LABELS = 6
_NEUTRAL_COLOR = "#6b7280"
_COLORS_BY_SIGN = {1: "#15803d", 0: _NEUTRAL_COLOR, -1: "#b91c1c"}
_FIGURE_WIDTH_INCHES = 4.6
_MIN_FIGURE_HEIGHT_INCHES = 3.2
_ROW_HEIGHT_INCHES = 0.24


def _list_labels(answer: Answer) -> Sequence[str]:
    return list(answer.values()) if isinstance(answer, Mapping) else answer


def _format_short_answer(answer: Answer) -> str:
    if isinstance(answer, str):
        return answer
    return f"[{format_truncated([label for label in _list_labels(answer) if label != 'O'], MAX_PRINTED_LABELS, ' ')}]"


def format_comparison(comparison: Comparison) -> str:
    """Return the verdict, the effect of each source and rule, and a few corrected and regressed examples."""
    lines = [str(comparison)]
    lines += [f"  The {name}, on top of the rest: {effect}." for name, effect in comparison.parts.items()]
    if comparison.rules:
        rows = [
            [
                f"{100 * rule.effect.mean:+.1f}",
                f"{100 * rule.effect.low:+.1f} to {100 * rule.effect.high:+.1f}",
                "hard" if rule.confidence is None else f"{rule.confidence:.2f}",
                format_rule_entry({"line": rule.line, "text": rule.text}),
            ]
            for rule in comparison.rules
        ]
        lines.append("\nPoints lost when the model predicts without one rule:")
        lines.append(format_table(["points", "95% interval", "confidence", "rule"], rows))
    for title, count, examples in (
        ("Fixed", comparison.fixed_count, comparison.fixed),
        ("Broken", comparison.broken_count, comparison.broken),
    ):
        lines.append(f"\n{title} in most seeds: {format_count(count, 'example')}.")
        lines += [
            f"  {example.place}: {_format_short_answer(example.without)} -> "
            f"{_format_short_answer(example.with_knowledge)}; the truth is {_format_short_answer(example.truth)}"
            for example in examples[:MAX_PRINTED_EXAMPLES]
        ]
    return "\n".join(lines)


def _create_figure(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, max(height, _MIN_FIGURE_HEIGHT_INCHES)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _to_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _plot_seeds(comparison: Comparison) -> str:
    figure, axes = _create_figure(_MIN_FIGURE_HEIGHT_INCHES)
    for baseline_score, knowledge_score in zip(comparison.without, comparison.with_knowledge):
        color = _COLORS_BY_SIGN[np.sign(knowledge_score - baseline_score)]
        axes.plot([0, 1], [100 * baseline_score, 100 * knowledge_score], "o-", color=color, alpha=0.75)
    axes.set(
        xticks=[0, 1], xticklabels=["without", "with knowledge"], xlim=(-0.3, 1.3), ylabel=f"{comparison.metric} (%)"
    )
    return _to_data_url(figure)


def _plot_effects(comparison: Comparison) -> str:
    """Rules are labelled by line number. Their text is the user's, and appears only in the escaped table."""
    effects = {"all knowledge": comparison.gain} | comparison.parts
    effects |= {f"line {rule.line}": rule.effect for rule in comparison.rules}
    figure, axes = _create_figure(_ROW_HEIGHT_INCHES * len(effects))
    for row, effect in enumerate(effects.values()):
        color = _COLORS_BY_SIGN[(effect.low > 0) - (effect.high < 0)]
        axes.errorbar(100 * effect.mean, row, xerr=100 * (effect.high - effect.mean), fmt="o", color=color, capsize=3)
    axes.axvline(0, color=_NEUTRAL_COLOR, linewidth=0.8)
    axes.set(
        yticks=range(len(effects)),
        yticklabels=list(effects),
        ylim=(len(effects) - 0.4, -0.6),
        xlabel="gain in points, with 95% interval",
    )
    return _to_data_url(figure)


def _format_answer(answer: Answer, text: str, has_tags: bool) -> str:
    if isinstance(answer, str):
        return answer
    labels = _list_labels(answer)
    if has_tags:
        labels = [f"{word}/{tag}" for word, tag in zip(text.split(" "), labels) if tag != "O"]
    return ", ".join(labels) or "(none)"


def prepare_page_path(path: PathLike) -> Path:
    """Return `path` if it ends in .html, or else `comparison.html` inside it. Its directory is created."""
    page_path = Path(path) if Path(path).suffix.lower() in (".html", ".htm") else Path(path) / "comparison.html"
    try:
        page_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {page_path}: {error.strerror}.") from None
    return page_path


def write_page(comparison: Comparison, path: PathLike) -> None:
    """Write an HTML page with embedded plots and no script."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("foreknow.report", "."), autoescape=True)
    page = environment.get_template("comparison.html").render(
        comparison=comparison,
        signature=SIGNATURE,
        seeds=_plot_seeds(comparison),
        effects=_plot_effects(comparison),
        format_answer=lambda answer, text: _format_answer(answer, text, comparison.task == "tag"),
    )
    try:
        Path(path).write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
