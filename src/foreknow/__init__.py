"""Teach a neural network what you already know.

Names load on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreknow.api import compare, load, solve, train
    from foreknow.constraints.distillation import distillation_loss, imitation_loss, teacher_loss
    from foreknow.constraints.learned import Learned
    from foreknow.constraints.protocol import Constraint, Teacher
    from foreknow.data.outputs import Classes, Labels, Tags
    from foreknow.errors import ForeknowError, ForeknowWarning
    from foreknow.graph.nn.gsnn import GSNN
    from foreknow.graph.nn.layers import GCN, RGCN
    from foreknow.io.options import use_read_options
    from foreknow.logic.function import Function
    from foreknow.logic.grammar.module import Grammar
    from foreknow.logic.horn.program import HornProgram
    from foreknow.logic.relational.bayes import RelationalModel
    from foreknow.logic.relational.dependency import DependencyNetwork
    from foreknow.logic.relational.markov import MarkovLogic
    from foreknow.logic.rules.confidences import fit_confidences
    from foreknow.logic.rules.module import Rules
    from foreknow.report.evidence import draw_evidence
    from foreknow.tasks.base import Model
    from foreknow.tasks.equation_discovery.run import discover
    from foreknow.tasks.relational_inference.inference import infer
    from foreknow.tasks.supervised.audit import check

_EXPORT_MODULES = {
    "Classes": "data.outputs",
    "Constraint": "constraints.protocol",
    "DependencyNetwork": "logic.relational.dependency",
    "ForeknowError": "errors",
    "ForeknowWarning": "errors",
    "Function": "logic.function",
    "GCN": "graph.nn.layers",
    "GSNN": "graph.nn.gsnn",
    "Grammar": "logic.grammar.module",
    "HornProgram": "logic.horn.program",
    "Labels": "data.outputs",
    "Learned": "constraints.learned",
    "MarkovLogic": "logic.relational.markov",
    "Model": "tasks.base",
    "RGCN": "graph.nn.layers",
    "RelationalModel": "logic.relational.bayes",
    "Rules": "logic.rules.module",
    "Tags": "data.outputs",
    "Teacher": "constraints.protocol",
    "check": "tasks.supervised.audit",
    "compare": "api",
    "discover": "tasks.equation_discovery.run",
    "distillation_loss": "constraints.distillation",
    "draw_evidence": "report.evidence",
    "fit_confidences": "logic.rules.confidences",
    "imitation_loss": "constraints.distillation",
    "infer": "tasks.relational_inference.inference",
    "load": "api",
    "solve": "api",
    "teacher_loss": "constraints.distillation",
    "train": "api",
    "use_read_options": "io.options",
}
__all__ = [
    "GCN",
    "GSNN",
    "RGCN",
    "Classes",
    "Constraint",
    "DependencyNetwork",
    "ForeknowError",
    "ForeknowWarning",
    "Function",
    "Grammar",
    "HornProgram",
    "Labels",
    "Learned",
    "MarkovLogic",
    "Model",
    "RelationalModel",
    "Rules",
    "Tags",
    "Teacher",
    "check",
    "compare",
    "discover",
    "distillation_loss",
    "draw_evidence",
    "fit_confidences",
    "imitation_loss",
    "infer",
    "load",
    "solve",
    "teacher_loss",
    "train",
    "use_read_options",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'foreknow' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"foreknow.{_EXPORT_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
