"""Metrics, validation splits, and comparisons over paired seeds."""
