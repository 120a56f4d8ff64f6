"""The task `classify`: one label or many for each row of text, table cells or images."""
