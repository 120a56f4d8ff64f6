"""The solver: physics-informed networks fitted by Gauss-Newton steps."""
