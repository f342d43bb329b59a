"""The datasets of a grouped pandas or polars frame."""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any


def is_grouped_frame(datasets: Any) -> bool:
    """Return whether `datasets` is the result of a pandas or polars group-by."""
    is_iterable = isinstance(datasets, Iterable)
    return is_iterable and hasattr(datasets, "agg") and not hasattr(datasets, "shape")


def split_groups(
    grouped_frame: Any, columns: Any, auxiliary_columns: Collection[str]
) -> list[tuple[Any, Any]]:
    """Return a (key, frame) pair for each group of `grouped_frame`.

    pandas groups keep their order, and polars groups are ordered by first occurrence. If `columns`
    is None, the key columns are dropped, except for the `auxiliary_columns`.
    """
    is_polars = type(grouped_frame).__module__.startswith("polars.")
    if is_polars:
        grouped_frame = copy.copy(grouped_frame)
        grouped_frame.maintain_order = True
        # `group_by_dynamic` and `rolling` use the last two attributes.
        keys = [getattr(grouped_frame, name, None) for name in ("by", "time_column", "group_by")]
        keys += getattr(grouped_frame, "named_by", {}).values()
        key_columns = set(_find_polars_key_columns(grouped_frame.df, keys))
    else:
        key_columns = set(getattr(grouped_frame, "exclusions", ()))
    dropped_columns = [name for name in key_columns if str(name) not in auxiliary_columns]
    # pandas has an empty group for each unobserved category.
    groups = [(key, frame) for key, frame in grouped_frame if len(frame)]
    if columns is not None or not dropped_columns:
        return groups
    if is_polars:
        return [(key, frame.drop(dropped_columns)) for key, frame in groups]
    return [
        (key, frame if frame.ndim == 1 else frame.drop(columns=dropped_columns, errors="ignore"))
        for key, frame in groups
    ]


def _find_polars_key_columns(frame: Any, keys: Iterable[Any]) -> Iterator[str]:
    """Yield the columns of `frame` that `keys` select. A computed key selects no column."""
    for key in keys:
        if isinstance(key, str):
            yield from frame.head(0).select(key).columns
        elif hasattr(key, "meta"):
            if key.meta.is_column_selection(allow_aliasing=True):
                yield from frame.head(0).select(key.meta.undo_aliases()).columns
        elif isinstance(key, Collection) and not hasattr(key, "dtype"):
            yield from _find_polars_key_columns(frame, key)
