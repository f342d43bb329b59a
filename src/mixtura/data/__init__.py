"""Datasets: validated rows, read in blocks from memory, a file, a device or Dask."""
