"""The stored form of a `solve` model. The weights are the tensor "weights" of `solution.safetensors`."""

from typing import TypedDict

from foreknow.serialization.time_encoding import TimeEncodingManifest


class TaylorNetworkManifest(TypedDict):
    """The architecture of one network, which every subdomain shares."""

    axes: list[str]
    periodic_axes: list[str]
    hidden_sizes: list[int]
    outputs: list[str]
    weight_offset: int
    """The index of the network's first weight in a subdomain's row of "weights"."""


class ExpressionProgramManifest(TypedDict):
    """The formulas that turn network outputs into fields. See `ExpressionProgram`."""

    steps: list[list[str | int | float]]
    results: list[int]


class SubdomainManifest(TypedDict):
    """One time window, or the whole domain."""

    bounds: dict[str, list[float]]
    """The lower and upper bound of each axis, in the order of the model's input columns."""
    disc_axes: list[str]
    periodic_axes: list[str]
    symbol_values: dict[str, float]
    program_index: int


class SolutionManifest(TypedDict):
    """The task's section of `model.json`."""

    fields: list[str]
    equations: list[str]
    problem_text: str
    time_axis: str | None
    marching_axis: str | None
    time_encoding: TimeEncodingManifest | None
    networks: list[TaylorNetworkManifest]
    programs: list[ExpressionProgramManifest]
    subdomains: list[SubdomainManifest]
