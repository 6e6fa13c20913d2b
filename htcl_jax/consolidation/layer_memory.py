"""Per-layer curvature estimates, and a parameter merge that is weighted by them."""

import jax.numpy as jnp
from flax import traverse_util
from jax import Array
from jax.flatten_util import ravel_pytree

from continual_jax.examples import Examples
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params, PRNGKey
from htcl_jax.consolidation import moments
from htcl_jax.consolidation.curvature import Curvature, Objective, fisher

_MAX_ROW_COUNT = 1 << 17

# Keyed by the path of a dense or convolutional layer, or by the path of any other parameter.
BlockCurvatures = dict[str, Curvature]


def compute_block_curvatures(
    network: Network, weights: Weights, examples: Examples, rank: int, key: PRNGKey
) -> BlockCurvatures:
    """Returns the curvature of the mean loss over `examples`, for each block of `weights`.

    A dense or convolutional layer gets the second moment of its input, with a 1 appended for the
    bias, as `rank` directions plus a diagonal. Every other parameter gets its Fisher diagonal.
    """
    importance = examples.real / examples.size.astype(float)
    params = traverse_util.flatten_dict(weights.params, sep="/")
    blocks = {}
    for name, rows in network.layer_inputs(weights, examples.x).items():
        # A large feature map has many patches, so a few examples estimate the second moment.
        max_example_count = max(_MAX_ROW_COUNT // rows.shape[1], 1)
        rows, is_real = rows[:max_example_count], examples.real[:max_example_count]
        example_weights = is_real / is_real.sum().astype(float)
        rows = jnp.pad(
            rows, ((0, 0), (0, 0), (0, len(_get_param_paths(name, params)) - 1)), constant_values=1
        )
        rows *= jnp.sqrt(example_weights / rows.shape[1])[:, None, None]
        blocks[name] = moments.compute_gram(rows.reshape(-1, rows.shape[-1]), rank, key)

    layer_param_paths = {path for name in blocks for path in _get_param_paths(name, params)}
    if other_params := {
        name: value for name, value in params.items() if name not in layer_param_paths
    }:
        w, unravel = ravel_pytree(other_params)

        def compute_losses(w: Array, batch: Examples) -> Array:
            updated_params = traverse_util.unflatten_dict(params | unravel(w), sep="/")
            logits = network.logits(weights._replace(params=updated_params), batch.x, batch.task)
            return example_losses(Scored(logits, batch))

        diagonals = unravel(
            fisher(Objective(compute_losses, examples, importance), w, key).diagonal
        )
        blocks |= {n: Curvature(d.ravel(), jnp.zeros((d.size, 0))) for n, d in diagonals.items()}
    return blocks


def compute_weighted_step(
    past: Curvature, present: Curvature, difference: Array, ridge: float
) -> Array:
    """Returns (S + S′ + 2εI)⁻¹ (S′ + εI) `difference`, for `difference` `[I, O]`.

    S is `past`, S′ is `present`, and ε = `ridge` · mean diag(S + S′). This is Eq. 5 with g = 0,
    H = S + εI, and S′ + εI in place of λI.
    """
    total = moments.add_moments(past, present)
    epsilon = ridge * moments.compute_full_diagonal(total).mean()
    # A block that no loss depends on has no curvature at all; any ε then gives the midpoint.
    epsilon = jnp.where(epsilon > 0, epsilon, 1)
    diagonal_term = (present.diagonal + epsilon)[:, None] * difference
    weighted_difference = diagonal_term + present.factor @ (present.factor.T @ difference)
    return total.solve(2 * epsilon, weighted_difference)


def merge_params(
    level_params: Params,
    local_params: Params,
    past: BlockCurvatures,
    present: BlockCurvatures,
    ridge: float,
) -> Params:
    """Returns `level_params` moved towards `local_params` by `compute_weighted_step` per block."""
    merged_params, target_params = (
        traverse_util.flatten_dict(p, sep="/") for p in (level_params, local_params)
    )
    for name, curvature in present.items():
        paths = _get_param_paths(name, merged_params)
        column_count = 1 if name in merged_params else merged_params[paths[0]].shape[-1]
        differences = [
            (target_params[path] - merged_params[path]).reshape(-1, column_count) for path in paths
        ]
        step = compute_weighted_step(past[name], curvature, jnp.concatenate(differences), ridge)
        for path, update in zip(paths, jnp.split(step, [len(differences[0])]), strict=False):
            merged_params[path] = merged_params[path] + update.reshape(merged_params[path].shape)
    return traverse_util.unflatten_dict(merged_params, sep="/")


def scale_curvatures(blocks: BlockCurvatures, factor: Array) -> BlockCurvatures:
    """Returns the curvatures of the loss multiplied by `factor`."""
    return {n: Curvature(factor * c.diagonal, factor**0.5 * c.factor) for n, c in blocks.items()}


def _get_param_paths(name: str, params: dict[str, Array]) -> list[str]:
    """Returns the paths in `params` of the block `name`: a parameter, or a kernel and its bias."""
    candidates = (name, f"{name}/kernel".lstrip("/"), f"{name}/bias".lstrip("/"))
    return [path for path in candidates if path in params]
