"""Array helpers and optimizers that import nothing from the domain."""
