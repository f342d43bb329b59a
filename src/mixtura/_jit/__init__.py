"""Kernels: their declaration, compilation by Numba, storage as machine code, and loading.

Only `compiler`, `numba_internals` and the modules of `intrinsics` import Numba, and they are
imported only to compile. A process that finds its machine code needs only llvmlite's linker.
"""
