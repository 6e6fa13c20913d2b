"""Baselines for storing many tasks: weight codecs, and continual learners that train on them."""
