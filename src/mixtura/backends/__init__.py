"""Backends: implementations of the E-step and of per-row outputs, for one block of rows.

`protocol` defines the interface, and `dispatch` selects an implementation.
"""
