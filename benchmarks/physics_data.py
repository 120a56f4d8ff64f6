"""The public data of the benchmarks on equations."""

import numpy as np
from common import DATASET_SOURCES, get_dataset_directory

from foreknow.physics.pinn.measurements import read_points

DATASET_SOURCES |= dict.fromkeys(
    ("burgers_shock", "allen_cahn", "kdv_raissi"), "github.com/maziarraissi/PINNs (Raissi et al. 2019)"
)
DATASET_SOURCES |= dict.fromkeys(
    ("pdefind_burgers", "pdefind_kdv", "pdefind_ks"), "github.com/dynamicslab/pysindy (Rudy et al. 2017)"
)
DATASET_SOURCES |= {
    "ghia_cavity": "github.com/barbagroup/PetIBM (Ghia et al. 1982)",
    "lynx_hare": "github.com/stan-dev/example-models (Hewitt 1921)",
    "schmidt_lipson": "github.com/erwincoumans/tiny-differentiable-simulator (Schmidt and Lipson 2009)",
}
REFERENCES = {"burgers": "burgers_shock", "allen_cahn": "allen_cahn", "kdv": "kdv_raissi"}


def find_dataset_file(name, pattern="*.mat"):
    return next(get_dataset_directory(name).glob(pattern))


def load_reference(name):
    """Columns of coordinates and of the true u, for the example of that name."""
    if name == "poisson":
        x, y = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1, 1, 101)] * 2))
        return {"x": x, "y": y, "u": np.sin(np.pi * x) * np.sin(np.pi * y)}
    return read_points(find_dataset_file(REFERENCES[name]), ["t", "x"], ["u"]).cells


def load_tracked_motion(name, fields):
    """A Schmidt-Lipson file's trials, times and first columns. Its header leaves out the first two names."""
    return dict(
        zip(["trial", "t", *fields], np.loadtxt(find_dataset_file("schmidt_lipson", f"{name}.txt"), comments="%").T)
    )


def compute_relative_error(values, truth):
    return float(np.linalg.norm(np.ravel(values) - np.ravel(truth)) / np.linalg.norm(truth))
