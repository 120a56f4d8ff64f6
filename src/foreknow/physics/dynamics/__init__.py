"""Equations as systems that evolve in time: ODEs, PDEs on a grid, and SDEs."""
