"""Knowledge as logic."""
