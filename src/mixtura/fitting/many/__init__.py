"""`fit_many`: independent fits of many datasets."""
