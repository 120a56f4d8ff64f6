"""The task `repose`: an image of a figure in a new pose."""
