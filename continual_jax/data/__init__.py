"""Loaders for named datasets and for user-supplied tables, arrays, images and texts."""
