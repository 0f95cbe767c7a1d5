"""The FLOPs of another framework's model, from its options and the shapes in figures.yaml."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from pydantic import PositiveInt, TypeAdapter, ValidationError

from paceline.train.flops import Extensions, flops_per_token
from paceline.train.shape import Shape

_REQUIRED = {"width", "layers", "heads", "mlp_dim", "vocab_size", "seq_len"}


def flops_from_options(*descriptions: Mapping[str, object]) -> float | None:
    """The FLOPs for one token of the model described, or None unless the descriptions add up to a whole shape.

    Their keys are `seq_len`, `gated`, and the sizes in Shape and Extensions. Later descriptions win.
    """
    given = {key: value for each in descriptions for key, value in each.items() if value is not None}
    try:
        gated = TypeAdapter(bool).validate_python(given.pop("gated", True))
        sizes: dict[str, Any] = TypeAdapter(dict[str, PositiveInt]).validate_python(given)
    except ValidationError:
        return None
    if not sizes.keys() >= _REQUIRED:
        return None
    seq_len = sizes.pop("seq_len")
    extensions = Extensions(**{name: sizes.pop(name) for name in Extensions._fields if name in sizes})
    defaults = {"kv_heads": sizes["heads"], "head_dim": sizes["width"] // sizes["heads"]}
    # Of a family, the count reads only whether its MLP is gated.
    shape = Shape(family="llama" if gated else "gpt2", **defaults | sizes)
    return flops_per_token(shape, seq_len, extensions)


@cache
def figure_table(table: str) -> dict[str, Any]:
    return dict(yaml.safe_load(files(__package__).joinpath("data", "figures.yaml").read_bytes())[table])
