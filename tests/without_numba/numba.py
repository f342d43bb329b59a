"""With this directory first on PYTHONPATH, any attempt to compile a kernel fails."""

raise ImportError("Numba is blocked, because an installed wheel must compile nothing.")
