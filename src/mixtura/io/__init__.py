"""Readers for CSV, Excel, Parquet and .npy files."""
