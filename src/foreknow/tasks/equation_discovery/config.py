"""The options of `discover`."""

from dataclasses import dataclass

from foreknow.data.options import Names, Options, define_option
from foreknow.errors import DataError, format_option

MAX_SPACE_AXES = 2


@dataclass(frozen=True, kw_only=True)
class EquationDiscoveryConfig(Options):
    """Find the differential equation behind noisy measurements."""

    time: str = define_option("t", "The column or array of times.", metavar="NAME")
    space: Names = define_option((), "A spatial axis.", metavar="NAME")
    fields: Names = define_option((), "A field; by default every other numeric column or array.", metavar="NAME")
    terms: Names = define_option((), "An additional candidate term, such as 'sin(t)'.", metavar="TEXT")
    pin: Names = define_option((), "A required term: 'u_xx', 'u_t: u_xx' or 'u_t = 2*u_xx'.", metavar="TEXT")
    order: int | None = define_option(
        None, "The order of the time derivative; by default 2 is tried where 1 fails.", minimum=1, maximum=2
    )
    stochastic: bool = define_option(False, "Find a drift and a diffusion.")
    trajectory: str | None = define_option(None, "The column or axis that separates trajectories.", metavar="NAME")
    time_unit: str | None = define_option(
        None, "The unit of time for dates: seconds, minutes, hours, days or years.", metavar="UNIT"
    )
    layout: Names = define_option((), "The order of an array's axes, if their lengths are equal.", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.space) > MAX_SPACE_AXES:
            raise DataError(f"{format_option('space')} takes up to {MAX_SPACE_AXES} axes, got {len(self.space)}.")
        if self.stochastic and (self.space or self.order == 2):
            conflict = format_option("space") if self.space else format_option("order", 2)
            raise DataError(
                f"{format_option('stochastic', True)} finds first-order equations in time alone, so it excludes "
                f"{conflict}."
            )
