import numpy as np
import pandas as pd
import pytest

from casper_jax.cli import main


@pytest.mark.slow
def test_a_table_with_uneven_sites_and_mixed_units_runs_and_is_reported(tmp_path):
    rng = np.random.default_rng(0)
    kind = rng.integers(np.repeat([2, 3], [80, 150]))
    table = {
        "site": np.repeat(["<b>", "=1+1"], [80, 150]),
        "kind": np.array(["a_b%", "c", "d"])[kind],
        "signal": 1e-3 * (kind + 0.1 * rng.normal(size=230)),
        "noise": 1e6 * rng.normal(size=230),
    }
    pd.DataFrame(table).to_csv(tmp_path / "sites.csv", sep=";", decimal=",", index=False)
    flags = "--label kind --task site --methods casper:steps=0 low-rank:rank=1 --tensorboard"
    output_directory = tmp_path / "run"
    assert (
        main(
            [
                "run",
                "--data",
                f"{tmp_path}/sites.csv",
                "--out",
                str(output_directory),
                *flags.split(),
            ]
        )
        == 0
    )
    tasks = pd.read_csv(output_directory / "tasks.csv").query("method == 'casper:steps=0'")
    assert tasks["task_name"].tolist() == ["<b>", "'=1+1"]
    assert tasks["accuracy_final"].min() > 90
    assert len(list(output_directory.glob("tensorboard/*/seed-0/events*"))) == 2

    assert main(["report", str(output_directory)]) == 0
    assert (
        f"& {tasks['accuracy_final'].mean():.2f} &" in (output_directory / "table.tex").read_text()
    )
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "data:image/svg+xml" in page and "<b>" not in page
