"""The file format of a mixture: JSON with a version and a checksum, as in docs/file-formats.md."""

import hashlib
import json
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mixtura._utils.files import open_atomic
from mixtura.distribution.parameters import MixtureParameters
from mixtura.model.layouts import get_layout

FORMAT_NAME = "mixtura.Mixture"
FORMAT_VERSION = 2
NUMERIC_KEYS = (  # In the order in which they are written and hashed.
    "weights",
    "means",
    "variances",
    "covariances",
    "loadings",
    "specific_variances",
    "noise_weight",
    "noise_box",
    "placeholders",
    "noise_tail",
    "degrees_of_freedom",
    "censoring",
    "deconvolved",
)
FACTOR_KEYS = {"loadings", "specific_variances"}
COVARIANCE_FORMS = [{"variances"}, {"covariances"}, FACTOR_KEYS]  # A file has exactly one of them.
COVARIANCE_KEYS = set().union(*COVARIANCE_FORMS)
ARGUMENT_KEYS = ("names", *NUMERIC_KEYS, "transforms", "tail_calibration")
ALL_KEYS = {"format", "version", *ARGUMENT_KEYS, "checksum"}
VERSION_2_KEYS = {
    "degrees_of_freedom",
    "censoring",
    "deconvolved",
    "transforms",
    "tail_calibration",
    *FACTOR_KEYS,
}
KNOWN_KEYS = {1: ALL_KEYS - VERSION_2_KEYS, 2: ALL_KEYS}
OPTIONAL_KEYS = {1: {*COVARIANCE_KEYS, "noise_tail"}, 2: {*COVARIANCE_KEYS, "tail_calibration"}}
MAX_FILE_BYTES = 2**33  # This exceeds the size of the largest mixture that a fit can produce.
PREFIX_BYTES = 64  # A prefix of this length must contain an opening brace, or only whitespace.

MixtureType = TypeVar("MixtureType")
FilePath = str | os.PathLike[str]


def _check_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a pathlib.Path, not {type(path).__name__}.")
    if not os.path.basename(path):
        raise ValueError(f"The path {os.fspath(path)!r} has no file name. Add one.")
    return Path(os.path.expanduser(path))


def _encode_limits(limits: Any) -> Any:
    """Return the (2, d) detector `limits` as lists with None for ±∞, which JSON lacks."""
    return None if limits is None else np.where(np.isinf(limits), np.array(None), limits).tolist()


def _decode_limits(field: Any) -> Any:
    """Return the `censoring` field of a file with ±∞ for None, inverting `_encode_limits`."""
    if field is None:
        return None
    return [
        [infinity if limit is None else limit for limit in limits]
        for limits, infinity in zip(field, [-np.inf, np.inf], strict=True)
    ]


def _update_digest(digest: "hashlib._Hash", key: str, value: Any) -> None:
    """Add the JSON `value` of `key` to `digest`: an object, a list, a string, a number or None."""
    if isinstance(value, dict):
        digest.update(f"{key}:object:{len(value)};".encode())
        for name in sorted(value):
            _update_digest(digest, name, value[name])
    elif isinstance(value, list):
        digest.update(f"{key}:list:{len(value)};".encode())
        for entry in value:
            _update_digest(digest, "", entry)
    elif isinstance(value, int | float):
        digest.update(f"{key}:number;".encode() + struct.pack("<d", value + 0.0))
    else:
        digest.update(f"{key}:{json.dumps(value)};".encode())


def compute_checksum(fields: dict[str, Any]) -> str:
    """Return the SHA-256 checksum of the values in `fields`, independent of JSON formatting."""
    digest = hashlib.sha256()
    fields = fields | {"censoring": _decode_limits(fields.get("censoring"))}
    for key in NUMERIC_KEYS:
        if fields.get(key) is not None:
            array = np.asarray(fields[key], "<f8")
            digest.update(f"{key}:{','.join(map(str, array.shape))};".encode())
            # Adding 0.0 converts −0.0 to 0.0, as some JSON tools do.
            digest.update((array + 0.0).astype("<f8").tobytes())
    for key, prefix in [("names", "name"), ("transforms", "transform")]:
        if not isinstance(fields.get(key), list | tuple | None):
            raise TypeError(f"{key} is not a list.")
        for entry in fields.get(key) or ():
            text = "" if entry is None and key == "transforms" else entry
            encoded_text = text.encode("utf-8", "surrogatepass")
            digest.update(f"{prefix}:{len(encoded_text)};".encode() + encoded_text)
    if fields.get("tail_calibration") is not None:
        _update_digest(digest, "tail_calibration", fields["tail_calibration"])
    return f"sha256:{digest.hexdigest()}"


def save_mixture(mixture: MixtureParameters, path: FilePath) -> None:
    """Write `mixture` to `path` atomically, with one JSON key per line."""
    values = mixture.to_arguments()
    if get_layout(mixture.gaussians.covariances).is_diagonal:
        values["variances"] = values.pop("covariances")
    values["censoring"] = _encode_limits(mixture.censoring)
    if mixture.transforms is not None:
        values["transforms"] = [entry and entry.to_text() for entry in mixture.transforms]
    fields = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "names": values["names"]}
    fields |= {key: np.asarray(values[key]).tolist() for key in NUMERIC_KEYS if key in values}
    fields["transforms"] = values["transforms"]
    if values["tail_calibration"] is not None:
        fields["tail_calibration"] = values["tail_calibration"]
    fields["checksum"] = compute_checksum(values)
    body = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fields.items())
    with open_atomic(_check_path(path)) as stream:
        stream.write(f"{{\n{body}\n}}\n".encode())


def _make_format_error(path: Path) -> ValueError:
    return ValueError(f"{path} is not a saved mixture. Pass a file that Mixture.save wrote.")


def _make_corruption_error(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"{path} was modified or corrupted after it was saved: {reason}. Restore the original. "
        "To change a mixture, construct a new Mixture and save that."
    )


def _read_bytes(path: Path) -> bytes:
    """Return the contents of `path`. Raise ValueError early for a non-JSON or oversized file."""
    with path.open("rb") as stream:
        prefix = stream.read(PREFIX_BYTES)
        if prefix.strip() and b"{" not in prefix:
            raise _make_format_error(path)
        byte_count = os.fstat(stream.fileno()).st_size
        if byte_count > MAX_FILE_BYTES:
            raise ValueError(
                f"{path} has {byte_count:,} bytes, too many for a saved mixture. Check the path."
            )
        return prefix + stream.read()


def _has_trailing_data(error: Exception) -> bool:
    """Return whether the text before the position of the JSON `error` is a complete document."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    try:
        json.loads(error.doc[: error.pos])
    except (ValueError, RecursionError):
        return False
    return True


def _read_fields(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise ValueError unless its format is `FORMAT_NAME`."""
    content = _read_bytes(path)
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        if content.rstrip().endswith(b"}") or _has_trailing_data(error):
            raise _make_corruption_error(path, f"it is not valid JSON ({error})") from error
        raise ValueError(
            f"{path} is truncated after {len(content):,} bytes. Copy or save it again."
        ) from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
        raise _make_format_error(path)
    return fields


def _check_integrity(fields: dict[str, Any], path: Path) -> None:
    """Raise unless `fields` has a supported version, the expected keys and a valid checksum."""
    version = fields.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} that "
            "this Mixtura reads. Upgrade Mixtura."
        )
    if not isinstance(version, int | float) or version not in KNOWN_KEYS:
        raise _make_corruption_error(path, f"there is no format version {version!r}")
    keys = set(fields)
    known_keys = KNOWN_KEYS[int(version)]
    required_keys = known_keys - OPTIONAL_KEYS[int(version)]
    if not required_keys <= keys <= known_keys or keys & COVARIANCE_KEYS not in COVARIANCE_FORMS:
        raise _make_corruption_error(path, "it has a missing or unexpected key")
    try:
        checksum = compute_checksum(fields)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise _make_corruption_error(path, "a value has an invalid type or shape") from error
    if fields["checksum"] != checksum:
        raise _make_corruption_error(path, "its checksum does not match its values")


def load_mixture(path: FilePath, constructor: Callable[..., MixtureType]) -> MixtureType:
    """Return `constructor(**arguments)`, for the `Mixture` arguments in the file at `path`."""
    path = _check_path(path)
    fields = _read_fields(path)
    _check_integrity(fields, path)
    if "variances" in fields:
        fields["covariances"] = fields.pop("variances")
    arguments = {key: fields[key] for key in ARGUMENT_KEYS if key in fields}
    arguments["censoring"] = _decode_limits(fields.get("censoring"))
    try:
        return constructor(**arguments)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} contains no valid mixture. {error}") from error
