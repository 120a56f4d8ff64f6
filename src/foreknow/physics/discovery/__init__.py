"""Finding the few terms of an equation that explain noisy data."""
