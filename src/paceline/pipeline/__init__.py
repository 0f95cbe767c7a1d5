"""Pipeline parallelism for any JAX model: each stage is its own program on its own mesh.

The names below are the whole public interface. Those that need JAX load on first use, so schedules run without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.pipeline.schedules import Op, PipelineError, Schedule, make_schedule
from paceline.pipeline.simulator import Cost, Timeline, simulate

if TYPE_CHECKING:
    from paceline.pipeline.model import Pipeline
    from paceline.pipeline.processes import initialize

__all__ = ["Cost", "Op", "Pipeline", "PipelineError", "Schedule", "Timeline", "initialize", "make_schedule", "simulate"]
_MODULE_OF = {"Pipeline": "model", "initialize": "processes"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
