"""A self-contained HTML report of a fit or a selection."""
