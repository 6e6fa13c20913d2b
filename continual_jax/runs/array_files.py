"""Reads and writes named arrays as one safetensors file."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from continual_jax.errors import UserError, require_known
from continual_jax.runs.checkpoints import Arrays
from continual_jax.runs.run_directory import write_atomically

_NUMPY_DTYPE_NAMES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"F8_{name.upper()}": f"float8_{name}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}


def serialize_arrays(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    """Returns the bytes of a safetensors file that contains `arrays` and `metadata`."""
    # safetensors writes the raw buffer and ignores strides, so arrays must be C-contiguous.
    return safetensors.numpy.save(
        {name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata
    )


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Writes `arrays` to the safetensors file `path`, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_arrays(arrays))


def read_arrays(path: Path) -> Arrays:
    """Returns the arrays of the safetensors file `path`, sorted by name.

    Supports dtypes that NumPy itself lacks, such as bfloat16 and the float8 types.

    Raises:
      UserError: if the file is missing or damaged, or has an unknown dtype.
    """
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise UserError(f"the file {path} is missing, truncated or damaged") from error
    arrays = {}
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        require_known(f"dtype of {name!r} in {path},", tensor["dtype"], _NUMPY_DTYPE_NAMES)
        values = np.frombuffer(tensor["data"], jnp.dtype(_NUMPY_DTYPE_NAMES[tensor["dtype"]]))
        arrays[name] = values.reshape(tensor["shape"])
    return arrays
