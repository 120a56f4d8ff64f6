"""Knowledge as a graph."""
