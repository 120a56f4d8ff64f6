"""Compiles formulas to smooth, decomposable, deterministic circuits."""
