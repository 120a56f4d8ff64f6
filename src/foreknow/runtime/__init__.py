"""Devices, process groups, threads and progress bars."""
