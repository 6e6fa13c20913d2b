"""Crops and flips, and the ResNet-18 that learns from them."""

import jax
import numpy as np
import pytest

from continual_jax.data.augment import crop_and_flip
from continual_jax.examples import Examples
from continual_jax.models.mlp import MLP
from continual_jax.models.table import build_module
from continual_jax.network import Inputs, Network
from continual_jax.stream import Head

KEY = jax.random.key(0)


def test_augmentation_samples_exactly_the_crops_within_four_pixels_and_their_flips():
    image = np.random.default_rng(0).integers(1, 256, (32, 32, 1), np.uint8)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)))
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    samples = np.asarray(crop_and_flip(np.repeat(image[None], 2000, axis=0), KEY))
    assert {view.tobytes() for view in samples} == expected


@pytest.mark.slow
def test_only_training_uses_augmented_images():
    head, inputs = Head("domain", ((0, 1), (2, 3))), Inputs((8, 8, 1), "uint8")
    unaugmented, augmented = (
        Network(MLP((), 2), head, inputs, augment=a) for a in ("none", "crop-flip")
    )
    x, y = np.random.default_rng(0).integers(256, size=(9, 8, 8, 1), dtype="u1"), np.zeros(9, int)
    weights = unaugmented.init(KEY)
    expected = unaugmented.logits(weights, x, y)
    np.testing.assert_array_equal(augmented.logits(weights, x, y), expected)
    assert not np.allclose(
        augmented.train_logits(weights, Examples(x, y, y, y == 0), KEY)[0], expected
    )


def test_resnet18_has_the_usual_number_of_weights_for_cifar():
    x = np.zeros((1, 32, 32, 3), np.float32)
    shapes = jax.eval_shape(build_module("resnet18", None, 10).init, KEY, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == 11_173_962
