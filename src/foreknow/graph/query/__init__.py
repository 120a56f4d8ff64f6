"""Links a question to entities, and follows paths from them."""
