"""Paceline: did JAX training get slower, can I trust that answer, and why?

The names below are the whole public interface. They load on first use, so that importing is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.experiments.api import gate as gate
    from paceline.logs.compare import compare as compare
    from paceline.logs.diagnose import diagnose as diagnose
    from paceline.logs.read import read_log as read_log
    from paceline.records.diagnosis import Diagnosis as Diagnosis
    from paceline.records.errors import InputError as InputError
    from paceline.records.errors import PacelineError as PacelineError
    from paceline.records.reading import Reading as Reading
    from paceline.records.result import GateResult as GateResult
    from paceline.records.result import Measure as Measure
    from paceline.records.result import SuiteResult as SuiteResult
    from paceline.records.result import Verdict as Verdict

__version__ = "0.1.0"

_HOMES = {
    "gate": "experiments.api",
    "compare": "logs.compare",
    "read_log": "logs.read",
    "diagnose": "logs.diagnose",
    "GateResult": "records.result",
    "SuiteResult": "records.result",
    "Measure": "records.result",
    "Verdict": "records.result",
    "Diagnosis": "records.diagnosis",
    "Reading": "records.reading",
    "InputError": "records.errors",
    "PacelineError": "records.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute '{name}'")
    return getattr(import_module(f"paceline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
