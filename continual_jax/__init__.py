"""Continual learning in JAX: task streams, models, learners, buffers, losses and metrics."""

import lazy_loader

# `__init__.pyi` lists the exports. They are imported lazily, so that `--help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
