"""The commands for equations: `solve` and `discover`."""

from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Argument, Option

import foreknow as fk
from foreknow.cli.options import JsonFlag, OverwriteFlag, add_flags
from foreknow.cli.output import print_json, print_stderr, print_stdout
from foreknow.cli.training_commands import print_training_report
from foreknow.tasks.equation_discovery.config import EquationDiscoveryConfig
from foreknow.tasks.pde_solving.config import PdeSolvingConfig

DEFAULT_PLOT_NAME = "discovery.png"


@add_flags(PdeSolvingConfig, names=("seconds", "seed", "width", "depth", "points"))
def solve(
    problem: Annotated[Path, Argument(metavar="PROBLEM", help="Equations, conditions and a domain, in TOML.")],
    out: Annotated[str, Option(metavar="MODEL", help="The directory to write.")],
    data: Annotated[str | None, Option(metavar="FILE", help=PdeSolvingConfig.data_help)] = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Find a network that satisfies equations, and infer their unknowns."""
    start_time = monotonic()
    solve_problem = fk.solve
    if (seconds := options.get("seconds", 0)) > 0:  # Importing the libraries counts towards the limit.
        options["seconds"] = max(seconds - (monotonic() - start_time), seconds / 2)
    solution = solve_problem(problem, data, out=out, overwrite=overwrite, **options)
    print_training_report("solve", {"model": out, "plot": str(Path(out) / "solution.png")} | solution.report, json)


def _format_discovery(summary: str, report: dict[str, Any]) -> str:
    from foreknow.report.text import format_interval, format_table

    sections = [summary]
    for left_side, terms in report["terms"].items():
        rows = [
            [f"{term['coefficient']:.5g}", format_interval(term["interval"]), f"{term['inclusion']:.2f}", term["term"]]
            for term in terms
        ]
        sections.append(format_table(["coefficient", "95% interval", "inclusion", f"term of {left_side}"], rows))
    if (error := report["held_out_error"]) is not None:
        sections.append(f"Simulated over the last fifth, it is {error:.1%} from the data, noise included.")
    return "\n\n".join(sections)


@add_flags(EquationDiscoveryConfig)
def discover(
    data: Annotated[list[str], Argument(metavar="DATA...", help="A long table, .mat, .npz or NetCDF; one or more.")],
    layout: Annotated[str, Option(metavar="NAMES", help="The order of a square array's axes, such as x,t.")] = "",
    plot: Annotated[str, Option("--plot", "--out", metavar="FILE", help="The plot to write.")] = DEFAULT_PLOT_NAME,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Find the equation behind noisy data."""
    from foreknow.report.overwriting import check_replaceable

    plot_path = Path(plot) if Path(plot).suffix else Path(plot) / DEFAULT_PLOT_NAME
    check_replaceable(plot_path, overwrite)
    discovery = fk.discover(data, layout=layout.split(",") if layout else (), **options)
    report = discovery.as_dict() | {"plot": str(plot_path) if discovery.can_plot else None}
    if json:
        print_json(report)
    else:
        print_stdout(_format_discovery(str(discovery), report))
    for note in discovery.notes:
        print_stderr(note)
    if report["plot"]:
        discovery.plot(plot_path)
        print_stderr(f"Wrote {plot_path}.")
