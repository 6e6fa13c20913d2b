import csv

import pandas as pd
from hypothesis import example, given
from hypothesis import strategies as st

from continual_jax.reports import formats
from continual_jax.runs.tables import read_table, write_tables

TABLE = pd.DataFrame({"name": ["<b>", "a_b%", "[x]|\\"], "score": ["1.5", "-2", "3"]})


def test_labels_are_escaped_in_html_markdown_and_latex():
    assert '<td class="words">&lt;b&gt;</td><td>1.5</td>' in formats.to_html(TABLE)
    assert formats.to_markdown(TABLE).splitlines()[2:] == [
        r"| \<b\> | 1.5 |",
        r"| a\_b% | -2 |",
        r"| \[x\]\|\\ | 3 |",
    ]
    assert formats.to_latex(TABLE).splitlines()[4:7] == [
        r"\textless{}b\textgreater{} & 1.5 \\",
        r"a\_b\% & -2 \\",
        r"{[}x]\textbar{}\textbackslash{} & 3 \\",
    ]


@given(st.lists(st.text("=+-@'\",1NAa\n", max_size=4), min_size=1, max_size=5))
@example(["=1+1", "'=", "NA", "007", ""])
def test_labels_round_trip_through_csv_and_formulas_are_escaped(tmp_path_factory, labels):
    directory, table = tmp_path_factory.mktemp("csv"), pd.DataFrame({"label": labels, "n": -1.5})
    write_tables(directory, {"tasks": table})
    with (directory / "tasks.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert all(not label.startswith(tuple("=+-@")) and n == "-1.5" for label, n in rows)
    assert read_table(directory, "tasks")["label"].tolist() == labels
