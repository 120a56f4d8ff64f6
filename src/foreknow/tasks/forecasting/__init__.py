"""The task `forecast`: a state-space model whose dynamics are known equations plus a network."""
