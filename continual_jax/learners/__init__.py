"""Continual learners: pure functions over one pytree, listed in `table.py`."""

import lazy_loader

# `continual_jax` exports these modules, and looks them up as attributes of this package.
__getattr__ = lazy_loader.attach(__name__, submodules=["buffer", "losses"])[0]
