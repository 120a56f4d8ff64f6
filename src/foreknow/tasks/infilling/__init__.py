"""The task `infill`: words for the blanks of a template."""
