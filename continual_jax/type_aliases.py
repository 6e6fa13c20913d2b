"""Type aliases for the pytrees and arrays that the three packages exchange."""

from typing import Any

import jax
import numpy as np

type PyTree = Any
"""Nested containers of arrays. As in Optax, a type checker cannot express the structure."""
type Params = PyTree
"""A model's trainable parameters, or a pytree of their structure, such as a gradient."""
type PRNGKey = jax.Array
type Scalar = jax.Array | float
"""A number that may be traced, such as a hyperparameter."""
type AnyArray = jax.Array | np.ndarray
"""An array on a device or on the host. `jax.jit` takes either."""
