"""Experiments: their settings, their run directories, and restoring their trained models."""
