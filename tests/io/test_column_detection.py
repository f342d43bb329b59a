"""Detection of feature columns: identifiers, years, amounts with units, and exclusions."""

import numpy as np
import pandas as pd
import pytest

from mixtura import File
from mixtura._utils.messages import DiagnosticKind
from mixtura.data.files import read_file
from mixtura.io.columns import ColumnSpec
from tests.support import find_note

RNG = np.random.default_rng(0)
HEIGHTS = RNG.normal(170, 8, 60).round(1)
POSTAL_CODES = RNG.choice([10001, 94110, 60614, 30301], 60)
PHONE_NUMBERS = RNG.integers(2_120_000_000, 9_179_999_999, 60)
YEARS = RNG.integers(1990, 2021, 60)
COUNTS = RNG.integers(5, 400, 60)


@pytest.fixture
def read_columns(tmp_path):
    def read_columns(columns, column_spec=None, **options):
        path = tmp_path / "data.csv"
        pd.DataFrame({"height": HEIGHTS, **columns}).to_csv(path, sep=";", index=False)
        return read_file(File(path, **options), column_spec or ColumnSpec())

    return read_columns


def get_exclusion_note(raw_data):
    return find_note(raw_data.notes, DiagnosticKind.EXCLUDED_COLUMNS)


@pytest.mark.parametrize(
    ("names", "values", "reason"),
    [
        ("zip,zipCode,ZIP_CODE,postcode,PLZ,Postal Code,home_zip5", POSTAL_CODES, "identifiers"),
        ("zip_cd,ship_to_zip,zip_of_residence,zip_code_prefix", POSTAL_CODES, "identifiers"),
        ("S/N,lot_number,passport_no,id_customer,account,CUSTOMERID", PHONE_NUMBERS, "identifiers"),
        ("income_year", YEARS, "dates"),
        ("zip", [*POSTAL_CODES[1:], "94110-1234"], "identifiers"),
        ("phone,tel,Téléphone,mobile_no,PhoneNumber,phone_home", PHONE_NUMBERS, "identifiers"),
        ("x", [f"+1{number}" for number in PHONE_NUMBERS], "identifiers"),
        ("serial,serial_no,serialnumber,Account #,acctNum,area_code", COUNTS, "identifiers"),
        ("survey_year,yr,SurveyYear,surveyyear,year_of_survey,Jahr", YEARS, "dates"),
        ("x", RNG.choice([2010, 2015, 2020], 60), "dates"),
    ],
)
def test_detection_excludes_identifier_columns_with_reason(read_columns, names, values, reason):
    for name in names.split(","):
        raw_data = read_columns({name: values})
        assert raw_data.table.names == ("height",)
        assert f"{name!r} ({reason}" in get_exclusion_note(raw_data)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("years_of_education,year,phone_minutes,mobile,cell_number,lines_of_code", COUNTS),
        ("zip_population,population_zip,account_balance,savings_account,hotel", POSTAL_CODES),
        ("phone_revenue,market_cap", PHONE_NUMBERS),
        ("hours_per_year,elevation,wave_height,season_points", YEARS),
        ("account,invoice,lot_number", COUNTS * 37),
        ("mobile,phone", COUNTS**2 * 500 + 10**6),
        ("number_of_views,no_of_shares", PHONE_NUMBERS),
    ],
)
def test_detection_keeps_measurements_with_identifier_like_names(read_columns, names, values):
    columns = dict.fromkeys(names.split(","), values)
    assert read_columns(columns).table.names == ("height", *columns)


@pytest.mark.parametrize(
    "template",
    [
        "USD {}",
        "{} EUR",
        "{}EUR",
        "CHF{}.50",
        "R$ {}",
        "{} 795 €",
        "€\u00a0{}",
        "kr {}",
        "UGX {}",
        "{} dollars",
        "{}kg",
    ],
)
def test_detection_rejects_currency_amounts_unless_excluded(read_columns, template):
    columns = {"income": ["unknown", *map(template.format, COUNTS[1:])]}
    with pytest.raises(ValueError, match=r"'income'.*not a plain number"):
        read_columns(columns)
    assert read_columns(columns, exclude="income").table.names == ("height",)


@pytest.mark.parametrize("template", ["GRB 050{}", "firm {}", "NGC {}", "{} Main Street"])
def test_detection_classifies_names_with_digits_as_text(read_columns, template):
    raw_data = read_columns({"name": [*map(template.format, COUNTS)]})
    assert "'name' (text)" in get_exclusion_note(raw_data)


def test_exclude_omits_columns_and_rejects_unknown_or_required_names(read_columns):
    columns = {"age": COUNTS, "score": [*HEIGHTS[1:], -999]}
    raw_data = read_columns(columns, exclude=["score"])
    np.testing.assert_array_equal(raw_data.table.values, np.column_stack([HEIGHTS, COUNTS]))
    assert "'score' (by request)" in get_exclusion_note(raw_data)
    assert read_columns(columns, keep=-999, exclude="age").table.values[-1, 1] == -999
    assert read_columns(columns, ColumnSpec(["age"]), exclude="score").table.names == ("age",)
    with pytest.raises(ValueError, match="no column 'agee'"):
        read_columns(columns, exclude="agee")
    with pytest.raises(ValueError, match=r"'age' is in File\(exclude="):
        read_columns(columns, ColumnSpec(["height", "age"]), exclude="age")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["1_1", "11", "-1"], ["1_1", "11", None]),
        (["01", "1", "2"], ["01", "1", "2"]),
        (["1e1", "10", "2"], ["1e1", "10", "2"]),
        (["0", "2.0", "-1.0"], [0, 2, None]),
    ],
)
def test_label_parsing_preserves_distinct_labels(read_columns, texts, expected):
    labels = read_columns({"plot": texts * 20}, ColumnSpec(labels="plot")).labels
    assert labels.categories[labels.codes].tolist() == expected * 20
