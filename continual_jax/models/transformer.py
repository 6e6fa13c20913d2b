"""One transformer encoder for ViT, DINOv2 and BERT, with optional LoRA (Hu et al., 2022)."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

ADAPTED_PROJECTIONS = ("query", "value")
PADDING_TOKEN_ID = -1  # The token id that pads a text to the sequence length.


class Transformer(nn.Module):
    """Maps normalised images `[B, H, W, 3]`, or token ids `[B, T]`, to features `[B, width]`.

    An image is split into patches after a class token, and the blocks are pre-norm, as in ViT.
    For text the blocks are post-norm, as in BERT.

    Attributes:
      width: the embedding size.
      layers: the number of blocks.
      heads: the number of attention heads.
      hidden: the width of each block's MLP.
      epsilon: the epsilon of the layer normalisations.
      patch: the side of a patch in pixels, or zero for text.
      vocabulary: the number of token ids, for text.
      pooling: whether the features are the `first` token's embedding, the `mean` of all, or with
        `none` every token's, `[B, T, width]`.
      unit_length: whether the pooled features are L2-normalised.
      rank: the rank of the adapters on the query and value projections, or zero for none.
    """

    width: int
    layers: int
    heads: int
    hidden: int
    epsilon: float
    patch: int = 0
    vocabulary: int = 0
    pooling: Literal["first", "mean", "none"] = "first"
    unit_length: bool = False
    rank: int = 0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        token_mask, x = (
            (None, self._embed_patches(x))
            if self.patch
            else (x != PADDING_TOKEN_ID, self._embed_tokens(x))
        )
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])
        x = x if self.patch else self._apply_layer_norm("norm", x)
        for layer in range(self.layers):
            # With first-token pooling, the last block needs only that token's output.
            query_count = 1 if layer == self.layers - 1 and self.pooling == "first" else x.shape[1]
            # Without the barrier, XLA adds up every earlier block's residual again in each block.
            x = jax.lax.optimization_barrier(
                self._apply_block(f"{layer}.", x, token_mask, query_count)
            )
        x = self._apply_layer_norm("norm", x) if self.patch else x
        if self.pooling == "none":
            return x
        x = (
            x[:, 0]
            if token_mask is None or self.pooling == "first"
            else x.mean(1, where=token_mask[..., None])
        )
        return x / jnp.linalg.norm(x, axis=1, keepdims=True) if self.unit_length else x

    def _embed_patches(self, images: jax.Array) -> jax.Array:
        (batch_size, height, width, _), side = images.shape, self.patch
        x = images[:, : height - height % side, : width - width % side]
        x = x.reshape(batch_size, height // side, side, width // side, side * 3).swapaxes(2, 3)
        x = nn.Dense(self.width, name="patches")(x.reshape(batch_size, -1, side * side * 3))
        return jnp.pad(x, ((0, 0), (1, 0), (0, 0)))  # The class token is part of its position.

    def _embed_tokens(self, ids: jax.Array) -> jax.Array:
        embeddings = self.param("words", nn.initializers.normal(), (self.vocabulary, self.width))
        return jnp.take(embeddings, ids.astype(jnp.int32), axis=0, mode="clip")

    def _apply_block(
        self, prefix: str, x: jax.Array, token_mask: jax.Array | None, query_count: int
    ) -> jax.Array:
        """Returns one block's outputs for the first `query_count` tokens of `x` `[B, T, width]`."""

        def apply_pre_norm(layer_name: str, x: jax.Array) -> jax.Array:
            return self._apply_layer_norm(prefix + layer_name, x) if self.patch else x

        def apply_post_norm(layer_name: str, x: jax.Array) -> jax.Array:
            return x if self.patch else self._apply_layer_norm(prefix + layer_name, x)

        x = apply_post_norm(
            "norm1",
            x[:, :query_count]
            + self._apply_attention(prefix, apply_pre_norm("norm1", x), token_mask, query_count),
        )
        hidden = nn.Dense(self.hidden, name=f"{prefix}up")(apply_pre_norm("norm2", x))
        hidden *= (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2  # GELU; `nn.gelu` takes the slower erfc.
        return apply_post_norm("norm2", x + nn.Dense(self.width, name=f"{prefix}down")(hidden))

    def _apply_attention(
        self, prefix: str, x: jax.Array, token_mask: jax.Array | None, query_count: int
    ) -> jax.Array:
        """Returns the self-attention outputs of the first `query_count` tokens of `x`."""

        def project_heads(projection_name: str, x: jax.Array) -> jax.Array:
            y = nn.Dense(self.width, name=prefix + projection_name)(x)
            if self.rank and projection_name in ADAPTED_PROJECTIONS:
                low_rank = nn.Dense(self.rank, False, name=f"{prefix}{projection_name}.lora_A")(x)
                zeros = nn.initializers.zeros
                y += nn.Dense(
                    self.width, False, kernel_init=zeros, name=f"{prefix}{projection_name}.lora_B"
                )(low_rank)
            return y.reshape(*y.shape[:2], self.heads, -1).swapaxes(1, 2)

        query = project_heads("query", x[:, :query_count]) * (self.width // self.heads) ** -0.5
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, project_heads("key", x))
        if token_mask is not None:
            scores += jnp.where(token_mask, 0, -1e9)[:, None, None]
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        attention_output = weights @ project_heads("value", x) / weights.sum(axis=-1, keepdims=True)
        return nn.Dense(self.width, name=f"{prefix}out")(
            attention_output.swapaxes(1, 2).reshape(len(x), query_count, -1)
        )

    def _apply_layer_norm(self, name: str, x: jax.Array) -> jax.Array:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)
