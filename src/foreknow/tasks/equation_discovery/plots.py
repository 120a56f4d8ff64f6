"""Figures of discovered equations against the data."""

from typing import TYPE_CHECKING

import numpy as np

from foreknow.data.sources import PathLike
from foreknow.physics.discovery.stochastic import Increments
from foreknow.report.figures import create_figure, plot_heatmap
from foreknow.tasks.equation_discovery.simulation import ValidationSimulation

if TYPE_CHECKING:
    from foreknow.physics.dynamics.sde import SDE

_MAX_FIELDS = 6
_MAX_BINS = 30
_MIN_STEPS_PER_BIN = 10


def _plot_curves(simulation: ValidationSimulation, fields: list[str], title: str, path: PathLike) -> None:
    with create_figure(path, len(fields), 1, title, 8) as grid:
        for axes, name in zip(grid[:, 0], fields):
            measured = simulation.measured[name]
            margin = np.ptp(measured) / 2
            axes.plot(simulation.times, measured, "k.", markersize=3, label="held out")
            axes.set(xlabel="t", ylabel=name, ylim=(measured.min() - margin, measured.max() + margin))
            axes.plot(simulation.times, simulation.simulated[name], label="simulated")
            axes.legend()


def _plot_heatmaps(simulation: ValidationSimulation, fields: list[str], title: str, path: PathLike) -> None:
    names = simulation.axes[-2:]
    coordinates = [simulation.times, *(axis.nodes for axis in simulation.space_axes)][-2:]
    with create_figure(path, len(fields), 3, title) as grid:
        for (measured_axes, simulated_axes, difference_axes), name in zip(grid, fields):
            measured = simulation.measured[name]
            simulated = simulation.simulated[name]
            label = f"{name}, held out"
            if len(simulation.space_axes) == 2:
                measured = measured[-1]
                simulated = simulated[-1]
                label += f" at t = {simulation.times[-1]:g}"
            limits = (measured.min(), measured.max())
            plot_heatmap(measured_axes, names, coordinates, measured, label, limits=limits)
            plot_heatmap(simulated_axes, names, coordinates, simulated, "simulated", limits=limits)
            plot_heatmap(difference_axes, names, coordinates, simulated - measured, "difference", colormap="coolwarm")


def plot_simulation(simulation: ValidationSimulation, title: str, path: PathLike) -> None:
    """Plot the simulated fields against the held-out data. With two spatial axes, only the last time is shown."""
    plot_fields = _plot_heatmaps if simulation.space_axes else _plot_curves
    plot_fields(simulation, simulation.fields[:_MAX_FIELDS], title, path)


def plot_increments(sde: "SDE", increments: Increments, title: str, path: PathLike) -> None:
    """Plot the drift and the squared diffusion against their estimates from the increments, in bins of each field."""
    import torch

    starts, ends = increments
    states = np.column_stack([starts[name] for name in sde.state])
    time_steps = ends["t"] - starts["t"]
    drifts = sde.f(torch.from_numpy(starts["t"]), torch.from_numpy(states)).numpy()
    diffusions = sde.g(torch.from_numpy(starts["t"]), torch.from_numpy(states)).numpy()
    with create_figure(path, min(len(sde.state), _MAX_FIELDS), 2, title) as grid:
        for row, name, drift, diffusion in zip(grid, sde.state, drifts.T, diffusions.T):
            bins = np.array_split(starts[name].argsort(), min(_MAX_BINS, len(time_steps) // _MIN_STEPS_PER_BIN))
            centers = [starts[name][indices].mean() for indices in bins]
            changes = ends[name] - starts[name]
            panels = {
                "drift": (changes / time_steps, drift),
                "diffusion squared": ((changes - drift * time_steps) ** 2 / time_steps, diffusion**2),
            }
            for axes, (panel_title, (estimated, predicted)) in zip(row, panels.items()):
                axes.plot(centers, [estimated[indices].mean() for indices in bins], "k.", label="increments")
                axes.plot(centers, [predicted[indices].mean() for indices in bins], "-", label="equation")
                axes.set(xlabel=name, title=panel_title)
                axes.legend()
