"""Estimates the memory of a traced function without compiling it."""

import math
from typing import Any

from jax.extend.core import Var, jaxprs_in_params

_VIEW_PRIMITIVES = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim")


def estimate_peak_bytes(jaxpr: Any) -> int:
    """Returns the peak total size of the live intermediate and output values of `jaxpr`.

    Unused values and views are excluded. XLA's fusion removes many others, so this overestimates.
    """
    live_variables = {variable for variable in jaxpr.outvars if isinstance(variable, Var)}
    variable_bytes = {
        variable: _count_bytes(variable) * (equation.primitive.name not in _VIEW_PRIMITIVES)
        for equation in jaxpr.eqns
        for variable in equation.outvars
    }
    live_bytes = peak_bytes = sum(variable_bytes.get(variable, 0) for variable in live_variables)
    for equation in reversed(jaxpr.eqns):
        if live_variables.isdisjoint(equation.outvars):
            continue
        operands = {variable for variable in equation.invars if isinstance(variable, Var)}
        live_bytes += sum(variable_bytes.get(variable, 0) for variable in operands - live_variables)
        nested_peak_bytes = max(
            map(estimate_peak_bytes, jaxprs_in_params(equation.params)), default=0
        )
        peak_bytes = max(peak_bytes, live_bytes + nested_peak_bytes)
        live_bytes -= sum(
            variable_bytes[variable] for variable in live_variables.intersection(equation.outvars)
        )
        live_variables.difference_update(equation.outvars)
        live_variables |= operands
    return peak_bytes


def _count_bytes(variable: Var) -> int:
    """Returns the size of `variable` in bytes, or 0 if it is not an array."""
    aval: Any = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
