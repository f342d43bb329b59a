"""The SIMD backend: compiled kernels for NumPy arrays.

Outside `backends`, only compiled loops import this package. Other code uses `select_backend`.
"""
