"""Examples -> model -> predictions -> metrics."""
