"""The CPU back end: serial numba kernels that release the GIL."""
