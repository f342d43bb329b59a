"""Fitting one model: argument validation, preprocessing, the EM driver and the `Fit` result."""
