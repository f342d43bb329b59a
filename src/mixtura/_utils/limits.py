"""Model sizes above which a fit is rejected before it allocates, or runs on a worker thread."""

from mixtura._utils.messages import InputError, Message, Option

MAX_COVARIANCE_ENTRIES = 2**28  # 2 GiB in float64, and a fit holds several copies.
# With measurement errors or censoring, each thread holds a copy for every SIMD lane.
MAX_INEXACT_COVARIANCE_ENTRIES = 2**22
MAX_SEARCH_COMPONENTS = 2**14  # The search compares all pairs of components.
LONG_KERNEL_CALL_FLOPS = 3e5  # Above this, a call into compiled code can delay Ctrl-C noticeably.


def has_long_kernel_calls(k: int, stored_rows: int, d: int) -> bool:
    """Return whether a compiled call on (`k`, `stored_rows`, `d`) covariances can delay Ctrl-C.

    The longest calls are an M-step with eigendecompositions, and a block with many missing values.
    """
    return k * stored_rows * stored_rows * d > LONG_KERNEL_CALL_FLOPS


def check_model_size(shape: tuple[int, int, int], covariance: str) -> None:
    """Raise `InputError` if a covariance array of `shape` exceeds `MAX_COVARIANCE_ENTRIES`.

    `covariance` is the name of the structure, for the message.
    """
    k, stored_rows, d = shape
    entry_count = k * stored_rows * d
    if entry_count > MAX_COVARIANCE_ENTRIES:
        diagonal_hint = Message(Option("covariance", "diag"), ", ") if stored_rows > 1 else ""
        raise InputError(
            f"With k = {k:,} and {d:,} columns, {covariance} covariances have {entry_count:,} "
            f"entries, above the limit of {MAX_COVARIANCE_ENTRIES:,}. Use ",
            diagonal_hint,
            "fewer columns or a smaller k.",
        )
