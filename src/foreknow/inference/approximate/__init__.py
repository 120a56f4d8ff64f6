"""Belief propagation and Gibbs sampling for factor graphs that are intractable to compile."""
