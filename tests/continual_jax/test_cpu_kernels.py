import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from continual_jax.kernels.cpu import cast_and_rearrange, transpose

pytestmark = pytest.mark.usefixtures("optimised")

round_and_transpose = jax.jit(lambda x: cast_and_rearrange(transpose, jnp.bfloat16, x))


@given(st.lists(st.integers(0, 2**32 - 1), min_size=6, max_size=6))
@example([0xFFFFFFFF, 0x7FFFFFFF, 0x7F800001, 0xFF800000, 0x7F7FFFFF, 0x80000000])
@example([0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x3FFF8000, 0x00008001])
def test_bitwise_rounding_matches_numpy_bfloat16_and_preserves_nans(bits):
    x = np.array(bits, np.uint32).view(np.float32).reshape(2, 3)
    with np.errstate(invalid="ignore"):
        expected = x.astype(jnp.bfloat16).astype(np.float32).T
    np.testing.assert_array_equal(np.asarray(round_and_transpose(x)).astype(np.float32), expected)
