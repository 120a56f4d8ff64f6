"""Knowledge that links examples: first-order rules, and networks over linked tables."""
