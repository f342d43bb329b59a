"""Detection of the columns that contain measurements, as opposed to identifiers, dates or text.

A column is excluded only if its values are consistent with its name, because a name such as
`mobile` or `year` can also denote a count.
"""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_count, format_names
from mixtura._utils.messages import Diagnostic, DiagnosticKind, FileOption, InputError, Option
from mixtura.io.fields import MAX_MATCHED_CHARACTERS, FieldGrid

# The columns that the CLI appends. The first three identify an output file.
OUTPUT_COLUMNS = "cluster", "probability", "log_density", "tail_probability"

MIN_PLAUSIBLE_FRACTION = 0.9  # The other values may be typing errors or missing-value codes.
MIN_COUNTER_FRACTION = 0.9  # The other increments of a counter may be skips or resets.
MIN_STEPS_FOR_STRIDE = 10  # With fewer steps, only a stride of 1 marks a counter.
MIN_DATE_SERIAL = 10_000  # Dates are stored as days since 1900, or as Unix time.
AMOUNT_SAMPLE_SIZE = 50  # The number of text fields per column that are matched against `_AMOUNT`.

_NUMBER_WORD = r"(?: ?(?:number|numbers|num|nummer|numero|no|nr|nbr|id))"
_QUALIFIERS = (
    rf"(?:{_NUMBER_WORD}| ?(?:codes?|cd)| (?:\d+|plus|prefix|home|work|office|main|primary"
    r"|secondary|day|evening|billing|shipping|customer|origin|destination))*"
)


def _compile_head_noun(nouns: str) -> re.Pattern[str]:
    """Return a pattern for names that end in one of `nouns`: `home zip`, not `zip population`."""
    return re.compile(rf"(?:.* )?(?:{nouns}){_QUALIFIERS}")


_POSTAL_NAME = _compile_head_noun(
    r"\w*zips?|\w*zipcode|\w*postcode|postal|postale|plz|postleitzahl|postnummer|postnr|pincode|cep"
    r"|zcta|fips|geoid|tract"
)
_PHONE_NAME = _compile_head_noun(
    r"(?!smart)\w*phone|tel|tele[fp]h?on[eo]?|telefoon|mobile?|mob|cell|handy|fax|msisdn|contact|whatsapp"
)
_SERIAL_NAME = _compile_head_noun(
    r"serial|seriennummer|kontonummer|ssn|iban|sku|barcode|ean|upc|isbn|imei|mrn|code"
    r"|(?:account|acct|acc|card|case|customer|cust|client|employee|invoice|licen[cs]e|member|order"
    rf"|part|patient|policy|reference|ref|registration|student|ticket|tracking){_NUMBER_WORD}"
)
# Amounts and counts can also have these names, so the values must have a fixed digit count.
_AMBIGUOUS_SERIAL_NAME = re.compile(
    r"(?:.* )?(?:sn|s n|key|tag|number|num|no|nr|nbr)|id .*|account|acct|invoice"
    r"|(?:customer|user|patient|subject|order|product|item|record|device|account)id"
)
_YEAR_NAME = re.compile(
    r"(year|jahr)s?\b|\b(year\w*|yrs?|yyyy|fy|yob|ano|anno|annee|jaar)\b|\b(wave|cohort|season)$"
)
# These words mark the name of a quantity: `lines of code`, `population zip`, `hours per year`.
_QUANTITY_WORD = re.compile(
    r"\b(per|by|total|mean|median|average|avg|count|population|pop|income|price|cost|sales|revenue"
    r"|spend|hours|minutes|lines)\b(?! year$| order)"
)
_PREPOSITION = re.compile(r"(?<!ship )(?<!bill )\b(of|in|on|to|from)\b")
_OF_PHRASE = re.compile(r" of .*")  # `zip of residence` is a zip code.

_INDEX_NAME = re.compile(r"column 1|Unnamed: 0(\.\d)?|index|rownames")
_ID_NAME = re.compile(r"(?i:(.*[ _.])?id)|.*[a-z]I[dD]")
_CLASS_NAME = re.compile(r"(?i)(.*[ _.])?(labels?|class|cluster|group|category|target)")
# `day` matches only as the whole name, because `steps per day` is a quantity.
_DATE_NAME = re.compile(r"(?i)day|(.*[ _.])?(date|datetime|timestamp)")
_DATE_TEXT = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d\d")
# The next three patterns are strings, because Arrow compiles them.
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[012])(0[1-9]|[12]\d|3[01])$"
_ZERO_PADDED_NUMBER = r"^0\d+$"
_CARD_OR_PHONE_NUMBER = r"^(\d{16,}|\+\d{10,})$"

# `_AMOUNT` matches a number with other characters: $5, 12%, 3.5kg, 3 kg (but not 3 May or 3 PM),
# 5;2 from a wrong separator, and (1.5) in accounting. Currency codes are listed, because other
# letters before a number, as in GRB 050509, indicate an identifier.
_CURRENCY = (
    r"([A-Z]{0,2}[$£¥\u20a0-\u20c0]|kr\.?|Rs\.?|Rp|RM|Fr\.|zł|Kč|AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP"
    r"|CNY|COP|CZK|DKK|EGP|EUR|GBP|GHS|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|KWD|KZT|LKR|MAD|MXN|MYR"
    r"|NGN|NOK|NZD|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
    r"|AFN|AMD|AOA|AZN|BAM|BHD|BOB|BTC|BWP|BYN|CRC|DOP|DZD|ETB|GEL|GTQ|HNL|HRK|IQD|IRR|JMD|JOD|KHR"
    r"|LBP|MDL|MKD|MMK|MNT|MUR|MWK|MZN|NAD|NPR|OMR|PYG|RWF|TND|TZS|UGX|UYU|UZS|VES|XAF|XOF|ZMW"
    r"|usd|eur|gbp|[Dd]ollars?|[Ee]uros?)"
)
_DIGITS = r"\d[\d.,'\u2019]*(\s\d{3})*([.,]\d+)?"
_AMOUNT = re.compile(
    rf"[-+−(]?({_CURRENCY}\s*[-−]?{_DIGITS}|{_DIGITS}\s*{_CURRENCY})\)?"
    rf"|-?{_DIGITS}(%|kg|km|cm|mm|mg|ml|lbs?|[.,]\d+\D{{1,5}}|\s(?![A-Z][a-z]{{2}}|[AP]M)\D{{1,5}})"
    r"|\d+[;\t].*|.*[;\t]-?\d+"
    r"|\([\d.,]*\d\)"
)


def _normalize_name(name: str) -> str:
    """Return `name` as lowercase ASCII words: `zipCode2` becomes `zip code 2`."""
    decomposed_name = unicodedata.normalize("NFKD", name.replace("#", " no"))
    ascii_name = decomposed_name.encode("ascii", "ignore").decode()
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", ascii_name)).lower()


def _has_values_in_range(values: FloatArray, lower: float, upper: float) -> bool:
    """Return whether at least `MIN_PLAUSIBLE_FRACTION` of `values` are in [`lower`, `upper`]."""
    return bool(np.mean((values >= lower) & (values <= upper)) >= MIN_PLAUSIBLE_FRACTION)


def _has_fixed_digit_count(values: FloatArray, min_digits: int) -> bool:
    """Return whether `MIN_PLAUSIBLE_FRACTION` of `values` share a digit count >= `min_digits`."""
    median_value = max(float(np.median(values)), 10.0 ** (min_digits - 1))
    lower_bound = 10 ** np.floor(np.log10(median_value))
    return _has_values_in_range(values, lower_bound, 10 * lower_bound - 1)


def _is_identifier_column(name: str, values: FloatArray) -> bool:
    """Return whether `name` and the integer `values` indicate postal, phone or serial numbers."""
    words = _normalize_name(name)
    if not words.startswith("n"):  # `number of visits` is a count.
        words = _OF_PHRASE.sub("", words)
    if _QUANTITY_WORD.search(words) or _PREPOSITION.search(words):
        return False
    if _POSTAL_NAME.fullmatch(words):
        return bool(np.median(values) >= 100)
    if _PHONE_NAME.fullmatch(words):
        # Cell counts reach millions, so `cell` and `contact` require ten-digit values.
        min_value = 1e9 if re.search(r"\b(cell|contact)\b(?! phone)", words) else 1e6
        has_wide_range = np.quantile(values, 0.9) > 10 * np.quantile(values, 0.1)
        # Local phone numbers have a fixed digit count, unlike counts.
        if has_wide_range and np.median(values) < 1e8:
            return False
        return _has_values_in_range(values, min_value, 1e15)
    if _SERIAL_NAME.fullmatch(words):
        return _has_values_in_range(values, 0, np.inf)
    return bool(_AMBIGUOUS_SERIAL_NAME.fullmatch(words)) and _has_fixed_digit_count(
        values, min_digits=6
    )


def _is_year_column(name: str, values: FloatArray) -> bool:
    """Return whether the column `name` with the integer `values` contains calendar years."""
    words = _normalize_name(name)
    if _QUANTITY_WORD.search(words):
        return False
    if _YEAR_NAME.search(words):
        return _has_values_in_range(values, 1000 if words == "year" else 1800, 2199)
    # For any other name, require 2 to 12 repeated recent years, as in a panel survey.
    years, counts = np.unique(values, return_counts=True)
    return bool(
        2 <= len(years) <= 12 and counts.min() >= 5 and 1970 <= years[0] < years[-1] <= 2035
    )


def _is_counter(values: FloatArray) -> bool:
    """Return whether `MIN_COUNTER_FRACTION` of the differences of `values` equal one stride."""
    steps = np.diff(values)
    stride = np.median(steps) if len(steps) >= MIN_STEPS_FOR_STRIDE else 1
    return bool(len(steps) >= 2 and stride and np.mean(steps == stride) >= MIN_COUNTER_FRACTION)


def _find_numeric_exclusion_reason(
    grid: FieldGrid, rows: IntArray, column: int, name: str, has_header: bool
) -> str | None:
    """Return the reason to exclude the numeric `column` of `grid`, or None to keep it.

    The tests use the column's `name` and its values in `rows`.
    """
    if grid.is_censored[rows, column].any():
        return None
    number_rows = rows[grid.is_number[rows, column]]
    values = grid.point_values[number_rows, column]
    texts = grid.columns[column].take(number_rows)

    def match_texts(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(texts, pattern))

    if _DATE_NAME.fullmatch(name) and values.min() >= MIN_DATE_SERIAL:
        return "dates"
    if (values != np.floor(values)).any():
        return None
    if _is_identifier_column(name, values):  # Some identifiers, such as 94110-1234, are text.
        return "identifiers or codes"
    if grid.is_text[rows, column].any():
        return None
    has_index_name = has_header and _INDEX_NAME.fullmatch(name)
    if (has_index_name and len(np.unique(values)) == len(values) > 2) or _is_counter(values):
        return "a row index or counter"
    if _is_year_column(name, values) or match_texts(_COMPACT_DATE).all():
        return "dates"
    if (
        _ID_NAME.fullmatch(name)
        or match_texts(_ZERO_PADDED_NUMBER).any()
        or match_texts(_CARD_OR_PHONE_NUMBER).all()
    ):
        return "identifiers or codes"
    if _CLASS_NAME.fullmatch(name) and 2 * len(np.unique(values)) <= len(values):
        return "class labels"
    return None


def _describe_text_column(grid: FieldGrid, rows: IntArray, column: int, name: str) -> str:
    """Return the reason to exclude the non-numeric `column` of `grid`, from its fields in `rows`.

    Raise an InputError that includes `name` if at least half of the sampled text fields are numbers
    with units, because such a column is probably an intended feature.
    """
    sample_rows = rows[grid.is_text[rows, column]][:AMOUNT_SAMPLE_SIZE]
    censored_rows = rows[grid.is_censored[rows, column]]
    if len(censored_rows) and not len(sample_rows):
        return f"only limits, such as {grid.columns[column][int(censored_rows[0])].as_py()!r}"
    if not len(sample_rows):
        return "no values"
    texts = grid.columns[column].take(sample_rows).to_pylist()
    amount_rows = [
        row
        for row, text in zip(sample_rows, texts, strict=True)
        if _AMOUNT.fullmatch(text[:MAX_MATCHED_CHARACTERS])
    ]
    if 2 * len(amount_rows) >= len(texts):
        raise InputError(
            f"Column {name!r} has {grid.format_field(amount_rows[0], column)}, which is not a "
            "plain number. Remove any unit or symbol, check ",
            FileOption("separator", ...),
            ", or pass the name to ",
            FileOption("exclude", ...),
            ".",
        )
    if number_count := int(grid.is_number[rows, column].sum()) - len(censored_rows):
        return f"{format_count(number_count, 'number')}, but more text, such as {texts[0][:30]!r}"
    return "dates" if _DATE_TEXT.match(texts[0]) else "text"


def _find_output_columns(names: set[str]) -> set[str]:
    """Return the `names` that are the `OUTPUT_COLUMNS` of an output file, with any suffix."""
    prefix = OUTPUT_COLUMNS[0]
    suffixes = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    output_names = set()
    for suffix in suffixes:
        group = [name + suffix for name in OUTPUT_COLUMNS]
        if names.issuperset(group[:3]):
            output_names |= names.intersection(group)
    return output_names


def detect_feature_columns(
    grid: FieldGrid,
    rows: IntArray,
    candidates: dict[int, str],
    known_reasons: Mapping[str, str],
    has_header: bool,
) -> tuple[list[int], list[Diagnostic]]:
    """Return the indices of the `candidates` to fit, and a diagnostic of the excluded ones.

    Args:
        grid: The first rows of the table.
        rows: The indices of the data rows in `grid`.
        candidates: The name of each candidate column, keyed by its index.
        known_reasons: The reason to exclude a column regardless of its values, keyed by its name.
        has_header: Whether the names come from a header row.
    """
    is_numeric = grid.find_numeric_columns(rows)
    output_names = _find_output_columns(set(candidates.values()))
    features = []
    names_by_reason: dict[str, list[str]] = {}
    for column, name in candidates.items():
        if name in known_reasons:
            reason: str | None = known_reasons[name]
        elif name in output_names:
            reason = "the output of an earlier fit"
        elif is_numeric[column]:
            reason = _find_numeric_exclusion_reason(grid, rows, column, name, has_header)
        else:
            reason = _describe_text_column(grid, rows, column, name)
        if reason:
            names_by_reason.setdefault(reason, []).append(name)
        else:
            features.append(column)
    listing = "; ".join(
        f"{format_names(names)} ({reason})" for reason, names in names_by_reason.items()
    )
    if not features:
        raise InputError(
            f"There is no numeric column to fit, only {listing}. Check ",
            FileOption("separator", ...),
            " and ",
            FileOption("na", ...),
            ", or select a column with ",
            Option("columns", ...),
            ".",
        )
    if not names_by_reason:
        return features, []
    excluded_count = format_count(len(candidates) - len(features), "column")
    message = f"Excluded {excluded_count}: {listing}."
    return features, [Diagnostic(DiagnosticKind.EXCLUDED_COLUMNS, message)]
