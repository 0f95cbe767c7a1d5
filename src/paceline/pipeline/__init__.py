"""Pipeline parallelism for any JAX model: each stage is its own program on its own mesh.

The names below are the whole public interface. They load on first use, so schedules need no JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.pipeline.model import Pipeline as Pipeline
    from paceline.pipeline.processes import initialize as initialize
    from paceline.pipeline.schedules import Op as Op
    from paceline.pipeline.schedules import PipelineError as PipelineError
    from paceline.pipeline.schedules import Schedule as Schedule
    from paceline.pipeline.schedules import make_schedule as make_schedule
    from paceline.pipeline.simulator import Cost as Cost
    from paceline.pipeline.simulator import Timeline as Timeline
    from paceline.pipeline.simulator import simulate as simulate

_MODULE_OF = {
    "Pipeline": "model",
    "initialize": "processes",
    **dict.fromkeys(("Op", "PipelineError", "Schedule", "make_schedule"), "schedules"),
    **dict.fromkeys(("Cost", "Timeline", "simulate"), "simulator"),
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
