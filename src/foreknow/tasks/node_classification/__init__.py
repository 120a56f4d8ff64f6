"""The task `nodes`: labels for the nodes of a graph, from a graph network and first-order rules."""
