"""Bayesian networks from probabilistic Horn clauses."""
