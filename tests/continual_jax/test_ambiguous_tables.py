"""Tables whose interpretation is ambiguous: ids, letter case, scripts and headers."""

import numpy as np
import pandas as pd
import pytest

from continual_jax import UserError
from continual_jax.data.choice import DataChoice
from continual_jax.data.columns import Column
from continual_jax.data.loading import load_dataset
from tests.tables import make_table


def test_recurring_categories_that_differ_in_case_are_distinct():
    cells = pd.Series(["AA", "Aa", "aa", "red"] * 2 + ["RED"])
    column = Column("genotype", "category").fit(cells)
    assert column.values == ("AA", "Aa", "aa", "red")
    assert column.encode(cells).argmax(axis=1).tolist() == [0, 1, 2, 3] * 2 + [3]
    assert Column("genotype", "category").fit(cells, is_legacy=True).values == ("aa", "red")


@pytest.mark.parametrize(
    "words",
    [("दिन", "दान"), ("கல்", "கால்"), ("كَتَبَ", "كُتُب"), ("ข้าว", "ขาว"), ("می\u200cرود", "می رود")],
)
def test_words_that_differ_in_a_combining_mark_have_different_encodings(words):
    x = Column("text", "text").fit(cells := pd.Series(words * 2)).encode(cells)
    assert x.any(axis=1).all() and not np.array_equal(x[0], x[1])


def test_a_format_2_column_still_splits_words_at_combining_marks():
    saved = Column(*["text", "text", False, ".", ("द", "न"), (1.0, 1.0)])
    np.testing.assert_allclose(saved.encode(pd.Series(["दिन"])), [[8**0.5, 8**0.5]])


@pytest.mark.parametrize("name", ["patient_id", "Subject ID", "userId"])
def test_an_id_that_repeats_is_a_group(name):
    table = make_table([], 100, 0).assign(**{name: np.arange(400) // 4})
    table["a"] = table[name] + 0.5
    train, test = load_dataset(DataChoice(table, keep=("a",)), True)[:2]
    assert train.x.shape[1] == 4 and not set(train.x[:, 0]) & set(test.x[:, 0])


@pytest.mark.parametrize("name", ["subject_id", "patient", "speaker name"])
def test_an_id_with_few_values_is_rejected_unless_its_role_is_specified(name):
    table = make_table([], 100, 0).assign(**{name: np.arange(400) % 10})
    with pytest.raises(UserError, match=f"the column '{name}' looks like an id"):
        load_dataset(DataChoice(table), True)
    widths = {"group": 4, "ignore": 4, "keep": 5, "categorical": 14}
    for flag, width in widths.items():
        choice = DataChoice(table, **{flag: name if flag == "group" else (name,)})
        assert load_dataset(choice, True).train.x.shape[1] == width


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_label_name_that_matches_only_a_data_cell_is_rejected(tmp_path, suffix):
    table = pd.DataFrame({"value": np.arange(20) / 7, "member": ["y", "n"] * 10, "outcome": 1})
    (table.to_csv if suffix == "csv" else table.to_excel)(tmp_path / f"t.{suffix}", index=False)
    with pytest.raises(UserError, match=r"unknown --label column 'y'.*value, member, outcome"):
        load_dataset(DataChoice(tmp_path / f"t.{suffix}", label="y"), True)
