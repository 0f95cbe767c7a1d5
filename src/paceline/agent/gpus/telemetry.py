"""The requests that have an agent sample its GPUs' clocks, power and temperature during a launch."""

from typing import Literal, TypedDict


class BeginSampling(TypedDict):
    """Sample for a launch that is about to start. It has no reply."""

    kind: Literal["telemetry"]
    action: Literal["begin"]
    launch: str
    vendor: str
    # Those on this node.
    ranks: list[int]


class EndSampling(TypedDict):
    """Forget a launch. The reply lists its GPUs, each with the fields of the record `GpuTelemetry` but the host."""

    kind: Literal["telemetry"]
    action: Literal["end"]
    launch: str
    # When its steady steps began and ended, in seconds after `BeginSampling`. None if it had none.
    steady: tuple[float, float] | None
    # The arm's *_VISIBLE_DEVICES, laid over the agent's own. None unsets.
    env: dict[str, str | None]
    # The places, among the GPUs that these leave, of those that this node's ranks were given. None means all.
    places: list[int] | None


TelemetryRequest = BeginSampling | EndSampling
