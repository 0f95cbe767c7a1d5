"""What a log says about its model and batch, so that different work is never compared silently."""

import re
from collections.abc import Iterator

_MAXTEXT = r"Config param {}: (\S+)"
_MEGATRON = r"\s{} \.{{3,}} (\S+)"

_STATEMENTS = {
    "model": [_MAXTEXT.format("model_name"), r"Building (\S+ \S+) with "],
    "parameters": [r"number parameters: ([\d.]+ billion)", r"size: ([\d,]+) total parameters"],
    "layers": [_MAXTEXT.format("base_num_decoder_layers"), _MEGATRON.format("num_layers")],
    "width": [_MAXTEXT.format("base_emb_dim"), _MEGATRON.format("hidden_size")],
    "MLP width": [_MAXTEXT.format("base_mlp_dim"), _MEGATRON.format("ffn_hidden_size")],
    "experts": [_MAXTEXT.format("num_experts"), _MEGATRON.format("num_experts")],
    "sequence length": [
        _MAXTEXT.format("max_target_length"),
        _MEGATRON.format("seq_length"),
        r"initialized with .*sequence length (\d+)",
    ],
    "batch per device": [_MAXTEXT.format("per_device_batch_size"), r"initialized with local batch size (\d+)"],
    "global batch": [
        _MAXTEXT.format("global_batch_size_to_train_on"),
        _MEGATRON.format("global_batch_size"),
        r"initialized with .*global batch size (\d+)",
    ],
    "devices": [r"Num_devices: (\d+), shape", _MEGATRON.format("world_size")],
    "precision": [_MAXTEXT.format("dtype"), _MEGATRON.format("params_dtype")],
    "quantization": [_MAXTEXT.format("quantization"), _MEGATRON.format("fp8")],
    "collective": [r"# Collective test starting: (\w+)"],
}
_PATTERNS = tuple((name, re.compile(each)) for name, patterns in _STATEMENTS.items() for each in patterns)
# A quick test that spares most lines those patterns.
_MAY_STATE_WORK = re.compile(
    r"Config param |Building |number parameters| total parameters| \.\.\.|initialized with|Num_devices|# Coll"
)


def stated_work(text: str) -> Iterator[tuple[str, str]]:
    """Yield each name and value that a line states, such as `("layers", "32")`."""
    if _MAY_STATE_WORK.search(text):
        for name, pattern in _PATTERNS:
            if match := pattern.search(text):
                # Releases print one value as 4 and 4.0, or as fp8 and QuantizationType.FP8.
                value = re.sub(r"^(torch|[A-Z]\w+)\.|\.0$", "", match[1]).lower()
                if value != "none":
                    yield name, value
