"""Plain types that every layer shares."""
