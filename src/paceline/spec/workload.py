"""What is trained."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, PositiveInt

from paceline.records.evidence import Gpu
from paceline.spec.values import Command, Env, XlaFlags

Options = dict[str, JsonValue]


class Workload(BaseModel, frozen=True, extra="forbid"):
    name: str = "custom"
    description: str = ""
    # Where its settings were published.
    source: str = ""
    framework: str = "builtin"
    command: Command = ()
    # A command written in JAX opts in to taking turns.
    hook: bool = False
    # The framework's own keys, which the framework checks.
    options: Options = {}
    # Defaults for `options`, under "default", a vendor, an architecture or a word of the GPU's name.
    per_gpu: dict[str, Options] = {}
    # Settings that it cannot do without. They win over a tuning profile and lose to an arm's.
    env: Env = {}
    xla_flags: XlaFlags = {}
    # The fewest nodes that it runs on.
    nodes: int = Field(default=1, ge=1)
    # The soft resource limits that it needs, under ulimit's names. Sizes are in bytes.
    limits: dict[Literal["nofile", "nproc", "memlock", "stack"], PositiveInt] = {}

    def on(self, gpus: Sequence[Gpu]) -> "Workload":
        """Fill in the defaults for a node's GPUs. The more specific wins, and `options` over all."""
        keys = ["default"]
        for gpu in gpus[:1]:
            keys += [gpu.vendor, gpu.arch, *re.findall(r"[A-Za-z0-9]+", gpu.name)]
        known = {key.lower(): options for key, options in self.per_gpu.items()}
        defaults = {name: value for key in keys for name, value in known.get(key.lower(), {}).items()}
        return self.model_copy(update={"options": defaults | self.options, "per_gpu": {}})
