"""The model directory: its atomic writer, its typed manifest, and migrations from earlier formats."""
