"""madengine's two result files, for the dashboards that read them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from paceline.records.base import ARMS, Arm
from paceline.records.result import GateResult, RunResult, Verdict
from paceline.records.run import Run
from paceline.records.steps import by_measure, split_measure
from paceline.reports.text import one_line, outcome
from paceline.spec.model import Spec
from paceline.spec.values import as_text
from paceline.stats.steady import steady_steps, summarise

PERF_COLUMNS = (
    *("model", "n_gpus", "nnodes", "gpus_per_node", "training_precision", "pipeline", "args", "tags"),
    *("docker_file", "base_docker", "docker_sha", "docker_image", "git_commit", "machine_name", "deployment_type"),
    *("launcher", "gpu_architecture", "performance", "metric", "relative_change", "status", "build_duration"),
    *("test_duration", "dataname", "data_provider_type", "data_size", "data_download_duration", "build_number"),
    "additional_docker_run_options",
)
RESULTS_COLUMNS = ("model", "performance", "metric")
_THROUGHPUT = "tok_per_s_per_gpu"

Row = dict[str, str | float | None]


def result_rows(name: str, run: Run) -> list[Row]:
    """Make a row for each arm and metric. An arm without a figure to trust has one row, with no performance."""
    gate = run.manifest.kind == "gate"
    rows = []
    arms = ARMS if gate else ARMS[:1]
    # A suite's counts are the candidate's.
    for arm in arms[-1:] if run.result and run.result.tests else arms:
        figures = _figures(run, arm)
        regressed = arm == "candidate" and getattr(run.result, "verdict", None) == Verdict.REGRESSION
        if run.result and run.result.tests:
            regressed = outcome(run.result) != Verdict.PASS
        shared = _setup_columns(run, arm) | {
            "model": f"{name}_{arm}" if gate else name,
            "status": "SUCCESS" if figures and not regressed else "FAILURE",
        }
        for metric, value in figures.items() or [(_THROUGHPUT, None)]:
            rows.append(shared | {"metric": metric, "performance": value})
    return rows


def render_csv(columns: Sequence[str], rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([columns, *([_cell(row.get(column)) for column in columns] for row in rows)])
    return text.getvalue()


def _bandwidth_metric(measure: str) -> str:
    series, size = split_measure(measure)
    return "_".join(["bus_gb_per_s", *series.split(), str(size)])


def _figures(run: Run, arm: Arm) -> dict[str, float]:
    """An arm's metrics: medians of the steady steps for every framework, never a mean or the last step."""
    result = run.result
    paired = {launch.pair for launch in run.launches if launch.arm != arm and not launch.failure}
    launches = [launch for launch in run.launches if launch.arm == arm and not launch.failure]
    if result and result.tests:
        return {"tests_passed": result.tests.passed}
    if isinstance(result, RunResult) and result.ok:
        bandwidths = {_bandwidth_metric(name): size.bus_gb_per_s for name, [size] in by_measure(result.sizes).items()}
        headline = bandwidths | {
            _THROUGHPUT: result.tokens_per_s_per_device,
            "seconds_per_step": result.step_seconds,
            "wall_seconds": result.wall_seconds,
        }
    elif isinstance(result, GateResult) and result.measures and result.verdict != Verdict.INVALID:
        launches = [launch for launch in launches if launch.pair in paired]
        headline = {
            _bandwidth_metric(each.name) if each.unit == "GB/s" else _THROUGHPUT: getattr(each, arm)
            for each in result.measures
            if each.unit in ("GB/s", "tokens/s/device")
        }
        headline["wall_seconds"] = next((getattr(m, arm) for m in result.measures if m.name == "wall time"), None)
    else:
        return {}
    steady = summarise([step for launch in launches for step in steady_steps(launch.steps, launch.dropped)], ())
    figures = {_THROUGHPUT: None, "TFLOPS_per_gpu": steady.tflops_per_device, "seconds_per_step": steady.step_seconds}
    return {metric: value for metric, value in (figures | headline).items() if value is not None}


def _setup_columns(run: Run, arm: Arm) -> Row:
    """The columns that say what an arm ran, and on what."""
    spec, nodes = Spec.model_validate({"folder": "."} | run.manifest.spec), run.manifest.nodes
    gpus = nodes[0].gpus if nodes else ()
    workload = spec.workload_of(arm).on(gpus)
    stack = run.manifest.stacks.get(arm)
    image = stack.image if stack else None
    precision = (workload.options.get(key) for key in ("quantization", "dtype"))
    return {
        "n_gpus": sum(len(node.gpus) for node in nodes),
        "nnodes": len(nodes) or spec.cluster.nodes,
        "gpus_per_node": len(gpus),
        "training_precision": as_text(next(filter(None, precision), "")),
        "args": " ".join(f"{key}={as_text(value)}" for key, value in workload.options.items()),
        "tags": f"paceline,{workload.framework},{arm}",
        "base_docker": image.reference if image else None,
        "docker_sha": image.id if image else None,
        "docker_image": (image.name or image.label) if image else None,
        "git_commit": next((each.commit for each in spec.stack(arm).libraries if each.commit), None),
        "machine_name": ",".join(dict.fromkeys(node.host for node in nodes)),
        "deployment_type": spec.cluster.kind,
        "launcher": "paceline",
        "gpu_architecture": gpus[0].arch if gpus else None,
        "test_duration": sum(launch.wall_seconds for launch in run.launches if launch.arm == arm),
    }


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        # A spreadsheet would run what starts like a formula.
        return re.sub(r"^(?=[=+@-])", "'", one_line(value))
    return "" if value is None else f"{value:.8g}"
