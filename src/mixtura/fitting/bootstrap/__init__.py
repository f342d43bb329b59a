"""The Bayesian bootstrap: standard errors and intervals from refits to reweighted rows."""
