"""Differential equations, conservation laws and symmetries as torch modules. Names are imported on first access."""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "conservation": ("Conserved", "ConservedIntegral", "ConservedSum", "DivergenceFree"),
    "dynamics.sde": ("SDE",),
    "residual": ("Residual",),
    "language.symbols": ("EquationError",),
    "symmetry": ("PermutationSymmetric", "RotationSymmetric", "Symmetric", "TranslationSymmetric"),
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
