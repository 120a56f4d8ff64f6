"""The task `link`: missing facts of a graph, from embeddings and first-order rules."""
