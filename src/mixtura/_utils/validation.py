"""Validation of scalar arguments. Each error message includes the parameter's `name`."""

from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

Seed = int | np.random.Generator | None


def check_integer(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int. Raise unless it is an integer of at least `minimum`."""
    # `int` comes first, because `isinstance` is slow for an abstract base class.
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_non_negative(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless it is a finite, non-negative number."""
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}.")
    return float(value)


def check_positive(name: str, value: object) -> float:
    """Return `value` as a float. Raise unless it is a finite, positive number."""
    if isinstance(value, Real) and not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}.")
    return check_non_negative(name, value)


def check_boolean(name: str, value: object) -> bool:
    """Return `value` as a bool. Raise unless it is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`. Raise unless it is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def make_rng(seed: Seed) -> np.random.Generator:
    """Return a NumPy generator for `seed`.

    A generator is returned unchanged. If `seed` is None, the entropy comes from the OS.
    """
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    if not isinstance(seed, Integral):
        raise TypeError(f"seed must be an integer or a numpy Generator, not {seed!r}.")
    return np.random.default_rng(check_integer("seed", seed, 0))
