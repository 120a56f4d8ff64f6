"""The fallback back end: differentiable torch operations that run on any device."""
