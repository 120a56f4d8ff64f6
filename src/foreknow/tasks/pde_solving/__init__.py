"""The task `solve`: a network that satisfies differential equations, for forward and inverse problems."""
