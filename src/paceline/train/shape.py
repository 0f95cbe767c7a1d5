"""The models: what each family is built from, and the presets. Imports no JAX."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Family(NamedTuple):
    """The traits that set a family of models apart from Llama."""

    activation: str = "silu"
    gated: bool = True
    # GPT's way: LayerNorm, biases and learned positions, in place of RMSNorm and rotary embeddings.
    gpt_style: bool = False
    scaled_embedding: bool = False


# By Hugging Face's model_type. Mistral's window and Mixtral's experts are numbers in a Shape.
FAMILIES = {
    "gpt2": Family("gelu", gated=False, gpt_style=True),
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "gemma": Family("gelu", scaled_embedding=True),
}


class RopeScaling(NamedTuple):
    """Llama 3.1's slowing of the long rotary wavelengths. The names are Hugging Face's."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class Shape:
    """A decoder's architecture. Checkpoints store these fields by name."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    vocab_size: int
    # The longest sequence that the model is meant for.
    context: int = 2048
    family: str = "llama"
    # How many positions a token sees, its own included.
    window: int | None = None
    experts: int = 1
    routed_experts: int = 1
    tied: bool = False
    norm_epsilon: float = 1e-5
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]


def _gpt(layers: int, width: int, heads: int, context: int, vocab_size: int = 50257) -> Shape:
    return Shape(layers, width, heads, heads, width // heads, 4 * width, vocab_size, context, "gpt2", tied=True)


def _llama3(layers: int, width: int, heads: int, mlp_dim: int) -> Shape:
    return Shape(layers, width, heads, 8, 128, mlp_dim, 128256, 8192, rope_base=500_000.0, rope_scaling=RopeScaling())


def _gemma(shape: Shape) -> Shape:
    return replace(shape, family="gemma", tied=True, norm_epsilon=1e-6)


def _mixtral(shape: Shape) -> Shape:
    return replace(shape, family="mixtral", experts=8, routed_experts=2, rope_base=1e6)


_TINY = Shape(layers=4, width=256, heads=4, kv_heads=4, head_dim=64, mlp_dim=1024, vocab_size=4096, context=256)
_7B = Shape(layers=32, width=4096, heads=32, kv_heads=8, head_dim=128, mlp_dim=14336, vocab_size=32000, context=4096)

PRESETS = {
    # Its temporary buffers pass 32 MiB, above which stock glibc maps fresh pages at every step, as it
    # does for real models. With fewer logits the example gate would have no difference to find.
    "llama-nano": Shape(2, 32, 2, 1, 16, 128, 4096, 256),
    "llama-tiny": _TINY,
    "llama-1b": Shape(16, 2048, 16, 8, 128, 8192, 32768, 4096),
    "llama-2-7b": replace(_7B, kv_heads=32, mlp_dim=11008),
    "llama-2-70b": Shape(80, 8192, 64, 8, 128, 28672, 32000, 4096),
    "llama-3.1-8b": _llama3(32, 4096, 32, 14336),
    "llama-3.1-70b": _llama3(80, 8192, 64, 28672),
    "llama-3.1-405b": _llama3(126, 16384, 128, 53248),
    "gpt-tiny": _gpt(4, 256, 4, 256, vocab_size=4096),
    "gpt-2": _gpt(12, 768, 12, 1024),
    "gpt-2-xl": _gpt(48, 1600, 25, 1024),
    "gpt-3-6.7b": _gpt(32, 4096, 32, 2048),
    "gpt-3-175b": _gpt(96, 12288, 96, 2048),
    "mistral-tiny": replace(_TINY, family="mistral", kv_heads=2, window=64),
    "mistral-7b": replace(_7B, family="mistral", context=8192, window=4096),
    "gemma-tiny": _gemma(replace(_TINY, kv_heads=1)),
    "gemma-2b": _gemma(Shape(18, 2048, 8, 1, 256, 16384, 256000, 8192)),
    "gemma-7b": _gemma(Shape(28, 3072, 16, 16, 256, 24576, 256000, 8192)),
    "mixtral-tiny": _mixtral(replace(_TINY, layers=2, mlp_dim=512)),
    "mixtral-8x7b": _mixtral(_7B),
    "mixtral-8x22b": _mixtral(Shape(56, 6144, 48, 8, 128, 16384, 32768, 4096)),
}
