"""Reads and writes a run directory's CSV files, escaping text that resembles a formula."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from continual_jax.errors import UserError
from continual_jax.runs.run_directory import write_atomically

# A spreadsheet evaluates a cell with this prefix as a formula. A leading apostrophe escapes it.
_FORMULA_PREFIX_PATTERN = r"'*[=+\-@\t\r]"
# `accuracy.csv` has a row for each pair of tasks, so a longer order gets a short alias there.
_MAX_ORDER_NAME_LENGTH = 100
_TEXT_COLUMNS = (
    "method",
    "order",
    "history",
    "group",
    "ordering",
    "cause",
    "task_name",
    "label",
    "predicted",
    "setting",
    "edge",
)


def write_tables(directory: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """Writes each of `tables` to `directory/NAME.csv`, atomically.

    If the `accuracy` or `scores` table has an order name above `_MAX_ORDER_NAME_LENGTH`
    characters, all its orders are replaced by aliases `#N`, which are listed in `orders.csv`.
    """
    for name, table in tables.items():
        if name in ("accuracy", "scores") and "order" in table:
            codes, orders = pd.factorize(table["order"].to_numpy())
            if any(len(str(order)) > _MAX_ORDER_NAME_LENGTH for order in orders):
                aliases = np.array([f"#{index}" for index in range(len(orders))])
                write_tables(
                    directory, {"orders": pd.DataFrame({"name": aliases, "order": orders})}
                )
                table = table.assign(order=aliases[codes])
        with write_atomically(directory / f"{name}.csv") as path:
            table.replace(f"^({_FORMULA_PREFIX_PATTERN})", r"'\1", regex=True).to_csv(
                path, index=False
            )


def read_table(directory: Path, name: str) -> pd.DataFrame:
    """Returns the table in `directory/NAME.csv`, with escapes and order aliases undone.

    Raises:
      UserError: if the file is missing or damaged.
    """
    path = directory / f"{name}.csv"
    try:
        table = pd.read_csv(
            path, dtype=dict.fromkeys(_TEXT_COLUMNS, str), keep_default_na=False, na_values=[""]
        )
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged: run the command again") from error
    table = table.fillna(dict.fromkeys(_TEXT_COLUMNS, ""))
    table = table.replace(f"^'({_FORMULA_PREFIX_PATTERN})", r"\1", regex=True)
    if name in ("accuracy", "scores") and "order" in table:
        codes, orders = pd.factorize(table["order"])
        if orders.str.startswith("#").any():
            orders = pd.Index(read_table(directory, "orders").set_index("name")["order"][orders])
        table["order"] = pd.Series(orders.to_numpy(object)[codes], dtype=object)
    return table
