import base64
import re
import shutil
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

from continual_jax.data import digits
from htcl_jax.cli import main
from htcl_jax.reports.plots import plot_bytes
from htcl_jax.reports.summary import format_summary_table
from htcl_jax.study.restoring import RunFolder
from tests.toys import make_blobs

pytestmark = pytest.mark.slow
SITES = ("<b>", "=1+1", "a_b% $x^$")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    x, y = make_blobs([20] * 6, seed=0)
    np.savez(directory / "<i>.npz", x=x, y=y % 2, task=np.array(SITES)[y // 2])
    flags = "--methods finetune finetune:lr=1e30 joint --seeds 0 1 --hidden 4 --tensorboard"
    assert (
        main(["run", "--data", f"{directory}/<i>.npz", "--out", f"{directory}/run", *flags.split()])
        == 1
    )
    assert main(["report", f"{directory}/run"]) == 0
    return directory / "run"


def test_the_page_is_self_contained_and_labels_are_escaped(directory):
    page = (directory / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "<i>" not in page and "&lt;b&gt;" in page
    plots = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(plots) == 9
    svg_trees = [
        ElementTree.fromstring(base64.b64decode(p.removeprefix("data:image/svg+xml;base64,")))
        for p in plots
    ]
    assert set(SITES) <= set(svg_trees[-1].itertext())
    assert ",'=1+1," in (directory / "tasks.csv").read_text()


def test_the_exported_tables_have_the_summarys_numbers_and_show_divergence(directory):
    scores = RunFolder(directory).runs.groupby("method")["accuracy"].agg(["mean", "std"])
    best, (mean, std) = scores["mean"].idxmax(), scores.loc[scores["mean"].idxmax()]
    assert f"| {best} | **{mean:.2f} ± {std:.2f}** |" in (directory / "table.md").read_text("utf-8")
    latex = (directory / "table.tex").read_text()
    assert rf"{best} & \textbf{{{mean:.2f} $\pm$ {std:.2f}}} &" in latex
    assert latex.count("textbf") == 1
    assert [path.read_bytes()[:4] for path in directory.glob("figures/*")] == [b"%PDF"] * 9
    assert "finetune:lr=1e30 & - & - & - & - & - & 0 & 0 & 0 & 12" in latex
    assert "(commonest class) & 50.00 & - &" in latex
    assert "| (commonest class) | 50.00 |" in (directory / "table.md").read_text()
    assert RunFolder(directory).summary["majority_accuracy"].tolist() == [50] * 3


def test_a_released_run_directorys_report_shows_the_majority_class_accuracy(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("fixtures") / "format-1.zip", tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    train, test = (np.bincount(digits.load(part).y).reshape(5, 2) for part in ("train", "test"))
    fraction = test[range(5), train.argmax(axis=1)] / test.sum(axis=1)
    assert (
        f"| (commonest class) | {100 * fraction.mean():.2f} |"
        in (tmp_path / "table.md").read_text()
    )


def test_no_mean_is_shown_for_a_diverged_method_and_no_spread_for_one_order():
    summary = pd.DataFrame(
        [("a", 70, 1, 6, 0), ("b", 99, 1, 5, 1), ("c", 80, 0, 1, 0)],
        columns=["method", "accuracy", "order_std", "orders", "diverged"],
    ).assign(majority_accuracy=60, metric="accuracy")
    table = format_summary_table(summary, {name: (name, "") for name in summary.columns[:3]})
    assert table.to_numpy().tolist() == [
        ["a", "70.00", "1.00"],
        ["b", "-", "-"],
        ["c", "80.00", "-"],
        ["(commonest class)", "60.00", "-"],
    ]


def test_tensorboard_gets_the_mean_accuracy_at_each_step(directory):
    (log,) = directory.glob("tensorboard/finetune/seed-1/*")
    raw, logged = log.read_bytes(), {}
    while raw:  # Each record is its length, a checksum, the event and another checksum.
        (length,) = struct.unpack_from("<Q", raw)
        event, raw = Event.FromString(raw[12 : 12 + length]), raw[16 + length :]
        logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert {path.name for path in directory.glob("tensorboard/*")} == {"finetune", "joint"}
    runs = RunFolder(directory).runs.query("method == 'finetune' and seed == 1")
    assert logged["accuracy/mean", 3] == pytest.approx(runs["accuracy"].mean())


def test_the_bytes_plot_joins_each_curves_methods_by_size():
    summary = pd.DataFrame(
        [("a", 3000, 90, 1), ("b", 1000, 80, 2), ("c", 2000, 70, 3)],
        columns=["method", "carried_bytes", "accuracy", "order_std"],
    )
    (axes,) = plot_bytes(summary, {"one": ["a", "b"], "other": ["c"]}).axes
    curves = {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in axes.containers}
    assert curves == {"one": [[1, 80], [3, 90]], "other": [[2, 70]]}


def test_an_invalid_directory_or_baseline_prints_one_error_line(directory, tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert main(["report", str(directory), "--baseline", "jiont"]) == 2
    first_line, second_line = capsys.readouterr().err.splitlines()
    assert "is not a run directory" in first_line and "did you mean 'joint'?" in second_line
