import dataclasses

import pytest

import htcl_jax
from experiments.der_baselines import PROTOCOL

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]
# Buzzega et al. (2020), Table 4, buffer 200: each mean, and its standard deviation.
PUBLISHED = {
    "er": (80.43, 1.89),
    "der": (84.55, 1.64),
    "derpp": (85.61, 1.40),
}


def test_the_learners_reach_the_der_papers_accuracy(data_dir, tmp_path):
    methods = tuple(text for text in PROTOCOL.methods if text.partition(":")[0] in PUBLISHED)
    experiment = dataclasses.replace(
        PROTOCOL, methods=methods, data_dir=data_dir("mnist"), out=tmp_path
    )
    summary = htcl_jax.run(experiment, progress=False)[0].summary
    assert summary["seeds"].tolist() == [5] * 3
    for row in summary.itertuples():
        mean, deviation = PUBLISHED[row.method.partition(":")[0]]
        assert abs(row.accuracy - mean) <= max(1, 2 * deviation), row
