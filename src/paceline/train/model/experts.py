"""A mixture of experts that drops no token, and multiplies each only by the experts that it chose.

The choices are sorted by expert into tiles of equal size, and a loop multiplies the tiles that are in use.

Suffixes name the axes: b batch, t position, n token, d width, f and g features, e expert, k choice,
c tile, r row of a tile.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paceline.pipeline.arrays import AnyMesh, spec
from paceline.train.layout import BATCH_AXES, tile_rows
from paceline.train.model.kernels import product
from paceline.train.shape import Shape
from paceline.train.weights.arrays import Weights

Linear = Callable[[Array, str], Array]
_set_row: Callable[..., Array] = jax.lax.dynamic_update_index_in_dim


class Tiles(NamedTuple):
    """Each tile's expert, and how many of the tiles are in use."""

    expert_c: Array
    used: Array


def mix_experts(
    x_btd: Array, layer: Weights, mlp: Callable[[Array, Linear], Array], *, shape: Shape, mesh: AnyMesh
) -> tuple[Array, Array]:
    """Return the experts' output, and each sequence's imbalance: 1 if its tokens spread evenly, and more if not."""
    probs_bte = jax.nn.softmax(product("btd,de->bte", x_btd, layer["router"]).astype(jnp.float32))
    _, choice_btk = jax.lax.top_k(jax.lax.stop_gradient(probs_bte), shape.routed_experts)
    chosen_btke = jax.nn.one_hot(choice_btk, shape.experts)
    share_btk = jnp.sum(chosen_btke * probs_bte[:, :, None], axis=-1)
    # By sequence, so that it is the same however the batch is split.
    imbalance_b = shape.experts * jnp.sum(chosen_btke.mean(axis=(1, 2)) * probs_bte.mean(axis=1), axis=-1)
    tokens, inward = spec(BATCH_AXES), spec("expert", None, "tensor")
    matrices = {"gate": inward, "up": inward, "down": spec("expert", "tensor", None)}
    in_specs, on_device = (tokens, tokens, tokens, matrices), partial(_on_device, mlp, shape.experts)
    on_each = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=tokens, check_vma=False)
    share_btk /= share_btk.sum(axis=-1, keepdims=True)
    weights = {name: layer[name].astype(x_btd.dtype) for name in matrices}
    return on_each(x_btd, choice_btk, share_btk, weights), imbalance_b


def _on_device(
    mlp: Callable[[Array, Linear], Array], experts: int, x_btd: Array, choice: Array, share: Array, local: Weights
) -> Array:
    """Pool the tokens of the expert axis's devices, and add up what each device's own experts make of them."""
    x_nd, choice_nk, share_nk = (
        jax.lax.all_gather(each.reshape(-1, each.shape[-1]), "expert", tiled=True) for each in (x_btd, choice, share)
    )
    count, rows = len(local["up"]), tile_rows(choice_nk.size, experts)
    row_nk, tiles = _assign_rows(choice_nk - count * jax.lax.axis_index("expert"), count, rows)
    # Rows without a token, and choices of other devices' experts, point past the end and read zeros.
    source = jnp.full(len(tiles.expert_c) * rows, choice_nk.size)
    source = source.at[row_nk.ravel()].set(jnp.arange(choice_nk.size), mode="drop")
    x_rd = _gather(x_nd, source // choice_nk.shape[1], row_nk)
    x_crd = x_rd.reshape(-1, rows, x_nd.shape[1])
    y_crd = mlp(x_crd, lambda x_crf, name: _grouped_product(x_crf, local[name], tiles))
    y_nkd = _gather(y_crd.reshape(x_rd.shape), row_nk.ravel(), source[:, None]).reshape(*row_nk.shape, -1)
    y_nd = jnp.sum(y_nkd * share_nk[..., None], axis=1).astype(x_btd.dtype)
    local_nd: Array = jax.lax.psum_scatter(jax.lax.psum(y_nd, "tensor"), "expert", tiled=True)  # type: ignore[no-untyped-call, unused-ignore]
    return local_nd.reshape(x_btd.shape)


def _assign_rows(choice_nk: Array, experts: int, rows: int) -> tuple[Array, Tiles]:
    """Give each choice a row, sorted by expert. An expert's rows start a new tile."""
    tiles = choice_nk.size // rows + experts
    chose_ne = jax.nn.one_hot(choice_nk.ravel(), experts, dtype=jnp.int32)
    tiles_e = -(-chose_ne.sum(axis=0) // rows)
    end_e = jnp.cumsum(tiles_e)
    row_n = jnp.sum(chose_ne * ((end_e - tiles_e) * rows + jnp.cumsum(chose_ne, axis=0) - 1), axis=1)
    row_nk = jnp.where(chose_ne.any(axis=1), row_n, tiles * rows).reshape(choice_nk.shape)
    return row_nk, Tiles(jnp.sum(jnp.arange(tiles)[:, None] >= end_e, axis=1), end_e[-1])


def _take(x_nd: Array, index: Array) -> Array:
    return jnp.take(x_nd, index, axis=0, mode="fill", fill_value=0)


@jax.custom_vjp
def _gather(x_nd: Array, index_r: Array, readers_nk: Array) -> Array:
    """Take the rows `index_r`. Given the rows that read each token, the backward pass gathers too, with no scatter."""
    return _take(x_nd, index_r)


_gather.defvjp(
    lambda x_nd, index_r, readers_nk: (_take(x_nd, index_r), readers_nk),
    lambda readers_nk, dy_rd: (_take(dy_rd, readers_nk).sum(axis=1), None, None),
)


def _each_tile(axes: str, x_crf: Array, weight_efg: Array, tiles: Tiles, features: int) -> Array:
    def multiply(tile: Array, y_crg: Array) -> Array:
        return _set_row(y_crg, product(axes, x_crf[tile], weight_efg[tiles.expert_c[tile]]), tile, 0)

    y_crg: Array = jax.lax.fori_loop(0, tiles.used, multiply, jnp.zeros((*x_crf.shape[:2], features), x_crf.dtype))
    return y_crg


@jax.custom_vjp
def _grouped_product(x_crf: Array, weight_efg: Array, tiles: Tiles) -> Array:
    """Multiply each tile in use by its expert's matrix."""
    return _each_tile("rf,fg->rg", x_crf, weight_efg, tiles, weight_efg.shape[2])


def _grouped_product_bwd(residuals: tuple[Array, Array, Tiles], dy_crg: Array) -> tuple[Array, Array, None]:
    x_crf, weight_efg, tiles = residuals

    def add(tile: Array, total_efg: Array) -> Array:
        expert = tiles.expert_c[tile]
        total_fg = total_efg[expert] + product("fr,rg->fg", x_cfr[tile], dy_crg[tile])
        return _set_row(total_efg, total_fg, expert, 0)

    x_cfr = x_crf.swapaxes(1, 2)
    dweight_efg = jax.lax.fori_loop(0, tiles.used, add, jnp.zeros(weight_efg.shape, jnp.float32))
    dx_crf = _each_tile("rg,fg->rf", dy_crg, weight_efg, tiles, x_crf.shape[2])
    return dx_crf, dweight_efg.astype(weight_efg.dtype), None


_grouped_product.defvjp(lambda *inputs: (_grouped_product(*inputs), inputs), _grouped_product_bwd)
