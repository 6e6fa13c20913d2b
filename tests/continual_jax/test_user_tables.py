import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.data.choice import DataChoice
from continual_jax.data.loading import load_dataset
from continual_jax.errors import UserError

ROWS = [
    (site, kind, 1000 * row + 0.25 * (row % 3), -1.5 * row)
    for row, (site, kind) in enumerate([(s, k) for s in ("s10", "s2") for k in ("é", "=1+1")] * 5)
]
CLEAN_CSV = "site,kind,mass,depth\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def load_csv(directory, text, encoding="utf-8", **flags):
    (directory / "data.csv").write_bytes(text.encode(encoding))
    explicit_encoding = None if encoding.startswith("utf") else encoding
    flags = {"label": "kind", "task": "site", "encoding": explicit_encoding} | flags
    return load_dataset(DataChoice(directory / "data.csv", **flags), with_test=True)


def assert_has_expected_rows(dataset):
    assert dataset.tasks == {"s2": (0, 1), "s10": (2, 3)}
    assert (len(dataset.train.y), len(dataset.test.y)) == (16, 4)
    actual = [
        ("s2" if y < 2 else "s10", dataset.names[y], *x.tolist())
        for split in (dataset.train, dataset.test)
        for x, y in zip(*split, strict=True)
    ]
    assert sorted(actual) == sorted(ROWS)


@given(
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    decimal=st.sampled_from(".,"),
    has_thousands=st.booleans(),
    preamble=st.sampled_from(
        ["", "\n\n", "Survey, 2020; by kind\n\n", "sep=;\n", "kind;;;\n;;;\n"]
    ),
    convert_case=st.sampled_from([str, str.upper, str.title]),
    has_blank_lines=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_spreadsheet_csv_dialect_loads_the_same_data(
    tmp_path_factory,
    separator,
    decimal,
    has_thousands,
    preamble,
    convert_case,
    has_blank_lines,
    line_end,
    encoding,
):
    def format_number(value):
        text = f"{value:{',' * has_thousands}.2f}"
        text = text.translate(str.maketrans(".,", ",.")) if decimal == "," else text
        return f'"{text}"' if separator[0] in text else text

    lines = [convert_case(separator.join(["site", "kind", "mass", "depth"]))]
    lines += [separator.join([*row[:2], *map(format_number, row[2:])]) for row in ROWS]
    if has_blank_lines:
        lines = [*lines[:4], "", separator * 3, *lines[4:], "  ", ""]
    text = (preamble + "\n".join(lines)).replace("\n", line_end)
    assert_has_expected_rows(load_csv(tmp_path_factory.mktemp("csv"), text, encoding))


def test_a_decomposed_accent_gives_the_same_label(tmp_path):
    assert_has_expected_rows(load_csv(tmp_path, CLEAN_CSV.replace("é", "e\u0301", 4)))


def test_parquet_gives_the_same_data(tmp_path):
    table = pd.DataFrame(ROWS, columns=["Task", "Label", "mass", "depth"])
    table.astype({"Label": "category"}).to_parquet(tmp_path / "data.parquet")
    assert_has_expected_rows(load_dataset(DataChoice(tmp_path / "data.parquet"), with_test=True))


@pytest.mark.parametrize("heading", ["", "id", "Unnamed: 0"])
def test_a_row_index_column_is_dropped(tmp_path, heading):
    lines = CLEAN_CSV.splitlines()
    text = "\n".join(f"{row or heading},{line}" for row, line in enumerate(lines))
    assert_has_expected_rows(load_csv(tmp_path, text))


def test_integer_labels_sort_numerically(tmp_path):
    text = CLEAN_CSV.replace("é", "10").replace("=1+1", "7")
    dataset = load_csv(tmp_path, text, task=None, ignore=("site",))
    assert (dataset.names, dataset.tasks) == ((7, 10), {})


def test_the_decimal_flag_resolves_an_ambiguous_separator(tmp_path):
    text = "kind;mass\n" + "a;1,250\nb;950\n" * 3
    with pytest.raises(UserError, match=r"row 2, column 'mass': 1,250 could have.*--decimal"):
        load_csv(tmp_path, text, task=None)
    assert set(load_csv(tmp_path, text, task=None, decimal=",").train.x.flat) == {1.25, 950}
    assert set(load_csv(tmp_path, text, task=None, decimal=".").train.x.flat) == {1250, 950}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Title\n\n" + CLEAN_CSV.replace("2000.5", ""),
            "row 6, column 'mass': the value is missing",
        ),
        (CLEAN_CSV.replace("2000.5", "NaN"), "row 4, column 'mass': 'NaN' is not a number"),
        (CLEAN_CSV.replace("2000.5", "inf"), "row 4, column 'mass'"),
        (CLEAN_CSV.replace("2000.5", "2 kg"), "'2 kg' is not a number.*--ignore"),
        (EUROPEAN_CSV.replace("2000,5", "2000.5"), "is not a number"),
        (CLEAN_CSV.replace("2000.5", "2000,5"), "row 4: cell 5 has no column name"),
        (CLEAN_CSV.replace("2000.5", "2,0,5"), "line 4"),
        (EUROPEAN_CSV.replace(";", ",").replace("-0,0", "-0,0,1"), "cells than its header|line 2"),
        (CLEAN_CSV.replace("s2,é,2000", "s2,,2000"), "row 4: the label is missing"),
        (CLEAN_CSV.replace("s2,é,2000", ",é,2000"), "row 4: the task is missing"),
        (CLEAN_CSV.replace("s2,é,2000", "s2,e,2000"), "row 4: the class 'e' is too small to split"),
        (CLEAN_CSV.replace("s2,é,2000", "S2,é,2000"), "only in letter case"),
        (CLEAN_CSV.replace("kind", "kinds"), "--label column 'kind': did you mean 'kinds'"),
        (CLEAN_CSV.replace("mass", "Kind"), "more than one column is named 'kind'"),
        ("site,kind,mass\n", "no rows below its header"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_an_invalid_table_is_reported_with_its_row(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_csv(tmp_path, text)


def test_true_and_false_are_inputs(tmp_path):
    dataset = load_csv(tmp_path, "kind,wet\n" + "a,TRUE\nb,false\n\n" * 3, task=None)
    np.testing.assert_array_equal(dataset.train.x[:, 0], dataset.train.y == 0)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "names", [("001", "01", "1"), ("1.0", "1.00", "2.0"), ("False", "NA", "True"), ("+1", "1")]
)
def test_label_and_task_strings_are_preserved_verbatim(tmp_path, names, suffix):
    table = pd.DataFrame([(t, n) for t in names for n in names] * 3, columns=["task", "label"])
    table["x"] = np.linspace(0, 1, len(table))
    getattr(table, f"to_{suffix}")(tmp_path / f"data.{suffix}", index=False)
    dataset = load_dataset(DataChoice(tmp_path / f"data.{suffix}"), with_test=True)
    assert sorted(dataset.tasks) == sorted(set(dataset.names)) == sorted(names)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("integer_row_count", [3, 30_000])
def test_an_ambiguous_thousands_separator_requires_the_decimal_flag(
    tmp_path, separator, integer_row_count
):
    text = ("kind,mass\n" + "a,987\n" * integer_row_count + "b,1.234\n" * 3).replace(",", separator)
    with pytest.raises(UserError, match=r"1\.234 could have.*--decimal"):
        load_csv(tmp_path, text, task=None)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("987", "1.234", "1.234.567"), {987, 1234, 1234567}),
        (("987", "1,234", "1,234,567"), {987, 1234, 1234567}),
        (("987", "1.234", "2,5"), {987, 1234, 2.5}),
        (("987", "1.125", "0.250"), {987, 1.125, 0.25}),
        (("1.125", "2.250", "3.500"), {1.125, 2.25, 3.5}),
        (("987", "1 234,500", "1'000"), {987, 1234.5, 1000}),
    ],
)
def test_one_unambiguous_number_determines_the_columns_number_format(tmp_path, cells, values):
    text = "kind\tmass\n" + "".join(f"{kind}\t{cell}\n" for kind in "ab" * 5 for cell in cells)
    assert set(load_csv(tmp_path, text, task=None).train.x.flat) == values


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("shift_jis", "犬猫"),
        ("iso2022_jp", "犬猫"),
        ("gbk", "牛鸟"),
        ("cp1251", "бя"),
        ("cp1252", "éü"),
        ("cp1250", "łř"),
    ],
)
def test_an_undetectable_encoding_requires_the_encoding_flag(tmp_path, encoding, labels):
    path = tmp_path / "data.csv"
    path.write_text("label,x\n" + f"{labels[0]},1\n{labels[1]},2\n" * 3, encoding)
    with pytest.raises(UserError, match="give its --encoding"):
        load_dataset(DataChoice(path), with_test=True)
    assert load_dataset(DataChoice(path, encoding=encoding), True).names == tuple(labels)
    with pytest.raises(UserError, match="unknown --encoding 'ansii'"):
        load_dataset(DataChoice(path, encoding="ansii"), with_test=True)
