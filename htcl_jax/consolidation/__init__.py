"""Consolidators, which merge a group's best model into the slower levels of the hierarchy."""

import lazy_loader

# `htcl_jax` exports these modules, and looks them up as attributes of this package.
__getattr__ = lazy_loader.attach(__name__, submodules=["curvature"])[0]
