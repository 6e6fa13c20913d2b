"""Splits a network's arrays into equal chunks, each of which is one output of a hypernetwork."""

import dataclasses
import functools
import math

import jax

from casper_jax.codes.coding import Shape, get_matrix_shape
from continual_jax.type_aliases import AnyArray


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The positions of arrays of `shapes` in a `[chunk_count, chunk]` matrix.

    Each array is flattened along the longer axis of its matrix. Arrays of at least `chunk` values
    come first and are aligned to chunks, so that where sizes allow, a chunk is one unit's weights.
    """

    shapes: tuple[Shape, ...]
    chunk: int

    @functools.cached_property
    def _spans(self) -> dict[int, tuple[int, int]]:
        """The offset and padded length of each array, by its index, in order of offset."""
        sizes = [math.prod(shape) for shape in self.shapes]
        spans, offset = {}, 0
        for index in sorted(range(len(sizes)), key=lambda index: sizes[index] < self.chunk):
            size = sizes[index]
            length = size if size < self.chunk else size + -size % self.chunk
            spans[index] = (offset, length)
            offset += length
        return spans

    @functools.cached_property
    def chunk_count(self) -> int:
        """The number of chunks."""
        return math.ceil(sum(length for _, length in self._spans.values()) / self.chunk)

    def get_array_indices(self) -> list[int]:
        """Returns, for each chunk, the index of the array that contains its first value."""
        return [
            index
            for index, (offset, length) in self._spans.items()
            for _ in range(
                math.ceil(offset / self.chunk), math.ceil((offset + length) / self.chunk)
            )
        ]

    def unpack(self, chunks: AnyArray) -> list[AnyArray]:
        """Splits `chunks` `[chunk_count, chunk]` into arrays of `shapes`."""
        flat_values, arrays = chunks.reshape(-1), []
        for index, shape in enumerate(self.shapes):
            fan_in, fan_out = get_matrix_shape(shape)
            offset, _ = self._spans[index]
            values = flat_values[offset : offset + fan_in * fan_out]
            arrays.append(
                (values.reshape(fan_out, fan_in).T if fan_in > fan_out else values).reshape(shape)
            )
        return arrays
