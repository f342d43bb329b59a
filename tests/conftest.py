import gc

from hypothesis import settings

# Derandomized for reproducibility, and without a deadline because the first call compiles kernels.
settings.register_profile("mixtura", derandomize=True, deadline=None, database=None)
settings.register_profile("long", settings.get_profile("mixtura"), max_examples=3000)
settings.load_profile("mixtura")


def pytest_collection_finish():
    """Exclude imported modules from garbage collection, which would traverse them repeatedly."""
    gc.freeze()
    gc.set_threshold(50_000)
