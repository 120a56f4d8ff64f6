"""Turns the columns of a table into network inputs."""
