"""Inference: compiles formulas and factor graphs to plans, and queries them through `kernels.registry`."""
