"""Runs the code blocks of docs/library.md in sequence, in one namespace."""

import jax
import numpy as np
import pytest

from htcl_jax import Sweep, parse_method
from tests.test_docs import BLOCK, ROOT


@pytest.mark.slow
def test_the_documented_loop_matches_the_sweep(float64):
    page, namespace = (ROOT / "docs/library.md").read_text(encoding="utf-8"), {}
    blocks = [code for _, code in BLOCK.findall(page)]
    assert len(blocks[0].splitlines()) <= 25
    for code in blocks:
        exec(code, namespace)

    texts = [f"ser:lr={rate},weight_decay=0+htcl" for rate in namespace["rates"]]
    methods = [parse_method(text, namespace["network"]) for text in texts]
    results = Sweep(namespace["stream"], methods, [(2, 0, 3, 1)], seeds=(0, 1, 2)).run()
    final = results.accuracy.query("step == 4").sort_values(["seed", "method", "task"])
    expected = final["accuracy"].to_numpy().reshape(3, 2, 4)
    np.testing.assert_allclose(jax.device_get(namespace["grid"]), expected)
    np.testing.assert_allclose(namespace["accuracy"], expected[0, 1])
    assert len(np.unique(expected.mean(axis=2))) > 3
