"""Sweeps over task orders: plans a graph of computation nodes once, and then executes it."""
