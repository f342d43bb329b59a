"""The files of a Parquet dataset: their discovery, partition keys and unified schema."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

IGNORED_PREFIXES = "_", "."  # Writers use them for metadata and for incomplete files.
UNNAMED_INDEX = "__index_level_0__"
PANDAS_METADATA_KEY = b"pandas"
SPARK_METADATA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


def _get_sort_key(path: Path) -> list[Any]:
    """Return a natural sort key for `path`, so that part.2 precedes part.10."""
    tokens = re.split(r"([0-9]+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _discover_files(directory: Path) -> list[Path]:
    """Return the paths of the data files in the tree of `directory`."""
    resolved_directory = directory.resolve()
    # The empty schema prevents Arrow from opening the files.
    dataset = ds.dataset(resolved_directory, pa.schema([]), ignore_prefixes=list(IGNORED_PREFIXES))
    files = [Path(file).relative_to(resolved_directory) for file in dataset.files]
    for parent in {parent for file in files for parent in file.parents}:
        for entry in (directory / parent).iterdir():  # Arrow skips a broken link without an error.
            if not entry.name.startswith(IGNORED_PREFIXES) and not entry.exists():
                raise ValueError(f"{str(entry)!r} is a broken symbolic link. Repair or remove it.")
    return [directory / file for file in files]


def _contains_directory(ancestor: Path, directory: Path) -> bool:
    """Return whether `directory` is in the tree of `ancestor`, following symbolic links."""
    selector = pyarrow.fs.FileSelector(str(ancestor.resolve()), recursive=True)
    entries = pyarrow.fs.LocalFileSystem().get_file_info(selector)
    descendants = [entry.path for entry in entries if entry.type == pyarrow.fs.FileType.Directory]
    return any(map(directory.samefile, [ancestor, *descendants]))


class ParquetLocation:
    """The `path` of a dataset: a file, a directory or a glob pattern.

    Attributes:
        root: The longest prefix of the path that is an existing directory. Only directories
            below `root` are partitions, and wildcard characters in `root` are literal.
        pattern: The components of the path below `root`. Empty for a directory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = next(prefix for prefix in (path, *path.parents) if os.path.isdir(prefix))
        self.pattern = path.relative_to(self.root).parts

    def _is_ignored(self, name: str) -> bool:
        """Return whether `name` has an ignored prefix that `pattern` does not include literally."""
        explicit_parts = (part for part in self.pattern if part.startswith(IGNORED_PREFIXES))
        is_requested = any(fnmatch(name, part) for part in explicit_parts)
        return name.startswith(IGNORED_PREFIXES) and not is_requested

    def _expand_pattern(self, pattern: tuple[str, ...]) -> Iterator[Path]:
        if not pattern or pattern == ("**",):  # glob omits the root from the matches of **.
            yield self.root
        for match in glob.iglob(os.sep.join(pattern), root_dir=self.root, recursive=True):
            if not any(map(self._is_ignored, Path(match).parts)):
                yield self.root / match

    def list_files(self) -> list[Path]:
        """Return the paths of the data files, without duplicates and in natural sort order."""
        if self.path.is_file():
            return [self.path]
        files: set[Path] = set()
        for match in self._expand_pattern(self.pattern):
            if match.is_dir():
                files.update(_discover_files(match))
            else:
                files.add(match)
        # A second link to a directory, such as latest -> day=9, must not duplicate its rows.
        resolved_root = self.root.resolve()
        unique_files: dict[Path, Path] = {}
        for file in sorted(files, key=_get_sort_key):
            resolved_path = file.parent.resolve() / file.name
            is_direct_path = resolved_path == resolved_root / file.relative_to(self.root)
            if resolved_path not in unique_files or is_direct_path:
                unique_files[resolved_path] = file
        return sorted(unique_files.values(), key=_get_sort_key)

    def covers_path(self, target: Path) -> bool:
        """Return whether a new file at `target` matches `pattern` or is in a matched directory."""
        for match in self._expand_pattern(self.pattern):
            if match.is_dir() and _contains_directory(match, target.parent):
                return True
        if not self.pattern or self._is_ignored(target.name):
            return False
        parents = filter(Path.is_dir, self._expand_pattern(self.pattern[:-1]))
        return fnmatch(target.name, self.pattern[-1]) and any(map(target.parent.samefile, parents))

    def parse_partition_keys(self, file: Path) -> dict[str, str | None]:
        """Return the Hive partition keys, such as year=2020, between `root` and `file`, by name."""
        relative_path = file.relative_to(self.root)
        names = [unquote(part.split("=")[0]) for part in relative_path.parent.parts if "=" in part]
        partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
        values = ds.get_partition_keys(partitioning.parse(relative_path.as_posix()))
        return {name: values.get(name) for name in names}


class Fragment(NamedTuple):
    """The metadata of one file of a dataset."""

    path: Path
    schema: Any
    partition_keys: dict[str, str | None]
    stored_index: list[str]  # The columns that hold a pandas index.
    range_index: dict[str, range]  # A pandas RangeIndex, which is stored only as metadata.


def read_fragment(path: Path, partition_keys: dict[str, str | None]) -> Fragment:
    """Return the `Fragment` of the file at `path`, from its footer and its `partition_keys`."""
    try:
        with pq.ParquetFile(path.absolute()) as reader:
            schema = reader.schema_arrow
            row_count = reader.metadata.num_rows
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"Cannot read {str(path)!r} as Parquet: it is truncated, or in another format. A "
            "directory or a pattern must hold only Parquet files; read other formats with Dask."
        ) from error
    duplicates = [name for name, count in Counter(schema.names).items() if count > 1]
    if duplicates:
        raise ValueError(f"{str(path)!r} has several columns named {duplicates[0]!r}. Rename them.")
    stored_index = []
    range_index = {}
    for level in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(level, str):
            stored_index.append(level)
            continue
        index_values = range(level["start"], level["stop"], level["step"])
        if len(index_values) == row_count:
            range_index[str(level["name"] or UNNAMED_INDEX)] = index_values
    return Fragment(path, schema, partition_keys, stored_index, range_index)


def _infer_key_type(values: list[str]) -> Any:
    """Return the first numeric Arrow type that round-trips all `values`, or the string type.

    Values such as "007" and "1.10" do not round-trip.
    """
    expected = [value.removesuffix(".0") for value in values]
    for data_type in pa.int32(), pa.int64(), pa.float64():
        with suppress(pa.ArrowInvalid):
            if pa.array(values, pa.string()).cast(data_type).cast("string").to_pylist() == expected:
                return data_type
    return pa.string()


def _promote_types(types: Collection[Any]) -> Any:
    """Return Arrow's common type for `types`, or a string type if there is none."""
    decoded_types = [
        data_type.value_type if pa.types.is_dictionary(data_type) else data_type
        for data_type in types
    ]
    for candidates in types, decoded_types:
        with suppress(pa.ArrowTypeError, pa.ArrowInvalid):
            schemas = [pa.schema({"column": data_type}) for data_type in candidates]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.large_string()


def _is_castable(fragment: Fragment, name: str, data_type: Any) -> bool:
    """Return whether column `name` of `fragment` casts to `data_type` without loss.

    For example, float64 cannot represent the integer 2⁵³ + 1.
    """
    stored_type = fragment.schema.field(name).type
    if stored_type == data_type or not pa.types.is_primitive(stored_type):
        return True
    with pq.ParquetFile(fragment.path.absolute(), pre_buffer=False) as reader:
        for batch in reader.iter_batches(columns=[name]):
            try:
                pc.cast(batch[name], data_type)
            except pa.ArrowInvalid:
                return False
    return True


def _unify_field(name: str, fragments: Sequence[Fragment], sources: list[Fragment]) -> Any:
    """Return the Arrow field that represents column `name` in all `fragments`.

    `sources` is the subset of `fragments` that store the column.
    """
    if not sources:
        keys = {fragment.partition_keys.get(name) for fragment in fragments}
        values = [key for key in keys if key is not None]
        return pa.field(name, _infer_key_type(values) if values else pa.int64())
    fields = [source.schema.field(name) for source in sources]
    first_field = fields[0]
    if not all(field.equals(first_field, check_metadata=True) for field in fields):
        data_type = _promote_types(dict.fromkeys(field.type for field in fields))
        if not all(_is_castable(source, name, data_type) for source in sources):
            data_type = pa.large_string()
        # Metadata that differs, such as the categories of a polars Enum, describes only one file.
        has_equal_metadata = all(field.metadata == first_field.metadata for field in fields)
        return pa.field(
            name, data_type, metadata=first_field.metadata if has_equal_metadata else None
        )
    return first_field if len(sources) == len(fragments) else first_field.with_nullable(True)


def update_metadata(metadata: dict[bytes, bytes] | None, retyped_names: Collection[str]) -> Any:
    """Return schema `metadata` that is valid after adding columns and retyping `retyped_names`.

    With the original metadata, pandas would restore the previous dtypes of the columns and of the
    column index, and Spark would read only the columns listed under `SPARK_METADATA_KEY`.
    """
    updated_metadata = {
        key: value for key, value in (metadata or {}).items() if key != SPARK_METADATA_KEY
    }
    if PANDAS_METADATA_KEY in updated_metadata:
        description = json.loads(updated_metadata[PANDAS_METADATA_KEY]) | {"column_indexes": []}
        for column in description["columns"]:
            if column.get("field_name") in retyped_names:
                column.update(pandas_type="mixed", numpy_type="object", metadata=None)
        updated_metadata[PANDAS_METADATA_KEY] = json.dumps(description).encode()
    return updated_metadata


def unify_schema(fragments: Sequence[Fragment]) -> Any:
    """Return an Arrow schema that represents the values of all `fragments` without loss.

    The stored columns come first, followed by the range indexes and the partition keys.
    """
    sources: dict[str, list[Fragment]] = {}
    for fragment in fragments:
        for name in fragment.schema.names:
            sources.setdefault(name, []).append(fragment)
    for fragment in fragments:
        for name in fragment.range_index:
            if name != UNNAMED_INDEX and len(fragments) > 1:  # Metadata holds only one range.
                sources.setdefault(name, [])
        for name in fragment.partition_keys:
            sources.setdefault(name, [])
    fields = [_unify_field(name, fragments, sources[name]) for name in sources]
    reference_schema = max(fragments, key=lambda fragment: len(fragment.stored_index)).schema
    reference_types = dict(zip(reference_schema.names, reference_schema.types, strict=True))
    retyped_names = {
        field.name for field in fields if field.type != reference_types.get(field.name)
    }
    metadata = reference_schema.metadata
    if retyped_names:
        metadata = update_metadata(metadata, retyped_names)
    return pa.schema(fields, metadata)
