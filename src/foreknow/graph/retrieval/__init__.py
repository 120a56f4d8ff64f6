"""Selects the subgraph that a question needs."""
