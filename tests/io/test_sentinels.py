"""Detection of missing-value codes such as -999."""

import re
import sys

import numpy as np
import pandas as pd
import pytest

from mixtura import File, Mixture
from mixtura.data.files import read_file
from mixtura.io.columns import ColumnSpec
from mixtura.io.sentinels import SentinelDetector

RNG = np.random.default_rng(0)
BODY_WEIGHTS = RNG.normal(70, 10, 3000).round(1)
INCOMES = RNG.lognormal(10.5, 0.6, 3000).round()
RATINGS = RNG.integers(1, 6, 3000).astype(float)


def scan_column(column, batch_size=700):
    detector = SentinelDetector(["x"])
    for start in range(0, len(column), batch_size):
        detector.add_batch(np.array(column[start : start + batch_size], float)[:, None])
    detector.check_no_sentinels()


@pytest.mark.parametrize("row", [0, 2999])
@pytest.mark.parametrize(
    ("column", "code"),
    [
        *(
            (BODY_WEIGHTS, code)
            for code in ["-999", "-9999", "999", "9999", "99999", "-99", "-999.25"]
        ),
        *(
            (BODY_WEIGHTS, code)
            for code in ["999.9", "-1e30", "9.96921e36", "-3.4028235e38", "-32768"]
        ),
        (INCOMES, "-999"),
        (INCOMES, "9999999"),
        (RATINGS, "99"),
        (RATINGS, "-9"),
        (BODY_WEIGHTS - 60, "-99.9"),
        (BODY_WEIGHTS, "1.7e308"),
        (BODY_WEIGHTS, "9.9e37"),
    ],
)
def test_detector_reports_single_sentinel_with_row(column, code, row):
    column = column.copy()
    column[row] = float(code)
    with pytest.raises(ValueError, match=f"{code} in row {row} of column 'x'.*na=.*keep="):
        scan_column(column)


def test_detector_reports_multiple_codes_despite_outliers():
    with pytest.raises(ValueError, match=r"-999 in.*-9999 in.* 9998 in.* 9999 in"):
        scan_column([-999, -9999, 9998, 9999, *BODY_WEIGHTS, 51234.5, -4321.5])


@pytest.mark.parametrize(
    "column",
    [
        [*RNG.integers(500, 990, 300), 999, 999, 999],
        [*RNG.normal(-70, 10, 300).round(), -99],
        [*RNG.normal(1013, 2, 300).round(), 999],
        [*RNG.choice([99, 199, 299, 499, 999], 300)],
        [*np.zeros(300), *INCOMES],
        [*BODY_WEIGHTS, 1e6, -1234.5],
        [*np.geomspace(1, 450, 40), 999],
        [*RNG.choice([-1, 1], 300)],
        [*RNG.lognormal(69, 1, 300), 1e30],
        [5, 3, 99],
        [*RNG.choice([199, 249, 299, 999], 300)],
        [*RNG.choice([9.99, 14.99, 19.99, 99.99], 300)],
        [*RNG.integers(-1, 40, 300)],
        [np.nan, np.nan],
    ],
)
def test_detector_accepts_measurements(column):
    scan_column(column)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("code", [-999.0, -999.9, 9.96921e36])
def test_reported_code_is_valid_for_na_and_keep(tmp_path, suffix, code):
    frame = pd.DataFrame({"mass": [*BODY_WEIGHTS[:40], code]})
    path = tmp_path / f"data.{suffix}"
    if suffix == "parquet":
        frame.astype("float32").to_parquet(path)
    elif suffix == "csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_excel(path, index=False)
    with pytest.raises(ValueError, match="missing-value code") as error_info:
        read_file(File(path), ColumnSpec())
    text = re.search(r"(\S+) in row", str(error_info.value))[1]
    assert float(text) == code
    assert np.isnan(read_file(File(path, na=[text]), ColumnSpec()).table.values[-1, 0])
    actual = read_file(File(path, keep=[text]), ColumnSpec()).table.values
    assert actual[-1, 0] == pytest.approx(code)


@pytest.mark.parametrize("text", ["1.8e308", repr(sys.float_info.max)])
def test_float64_limit_is_reported_and_valid_for_na(tmp_path, text):
    path = tmp_path / "data.csv"
    path.write_text("\n".join(["mass", *map(str, BODY_WEIGHTS[:40]), text]))
    with pytest.raises(ValueError, match=r"1\.8e308.*'mass'.*na=.*keep="):
        read_file(path, ColumnSpec())
    assert np.isnan(read_file(File(path, na=["1.8e308"]), ColumnSpec()).table.values[-1, 0])


@pytest.mark.parametrize(
    ("column", "code"), [(np.arange(300) % 70 + 18, -1), (np.geomspace(1e3, 6e5, 40), 999999)]
)
def test_detector_rejects_repeated_isolated_code(column, code):
    with pytest.raises(ValueError, match=f"{code} in row 0"):
        scan_column([*[code] * 5, *column])


@pytest.mark.parametrize("name", ["data.npy", "data.parquet"])
def test_typed_formats_are_checked_in_fits_and_queries(tmp_path, name):
    frame = pd.DataFrame({"mass": [*BODY_WEIGHTS[:40], -999]})
    np.save(tmp_path / "data.npy", frame)
    frame.to_parquet(tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="-999 in row 40"):
        read_file(tmp_path / name, ColumnSpec())
    mixture = Mixture([1], means=[[70]], covariances=[[100]])
    with pytest.raises(ValueError, match=r"-999 in row 40.*File\(keep="):
        mixture.predict(tmp_path / name)
    assert len(mixture.predict(File(tmp_path / name, keep=[-999]))) == 41
