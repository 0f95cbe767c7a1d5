"""Reading the drivers' sensors, and giving each reading to its launch."""

import os
import struct
from itertools import islice

import fake_gpus
import pytest
from fake_gpus import H100, LOADED

from paceline.agent.gpus.amd import amd_gpus
from paceline.agent.gpus.amd_sensors import AmdSensors
from paceline.agent.gpus.nvidia_sensors import NvidiaSensors
from paceline.agent.gpus.sampling import GpuSampler
from paceline.agent.gpus.sensors import AVERAGE_LAG, INSTANT_LAG, PERIOD_SECONDS, SensorReading
from paceline.agent.gpus.series import SensorSeries

CAUSES = ("power_cap", "thermal_slowdown", "hardware_slowdown")
NEW_FIELDS = ["clocks_event_reasons.active", "power.draw.instant"]


@pytest.fixture
def read_nvidia(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("SLURM_STEP_ID", raising=False)

    def read(rows, **behaviour):
        fake_gpus.install(tmp_path / "bin", rows, **behaviour)
        sensors = NvidiaSensors(tmp_path)
        readings = iter(sensors)
        first = list(islice(readings, sum(isinstance(row, dict) for row in rows)))
        sensors.close()
        assert not list(readings)
        return first

    return read


def test_nvidias_reasons_are_told_apart(read_nvidia):
    masks = {0x1: (0, 0, 0), 0x4: (1, 0, 0), 0x20: (0, 1, 0), 0x48: (0, 1, 0), 0x88: (0, 0, 1), 0x8: (0, 0, 1)}
    readings = read_nvidia([H100 | LOADED | {"clocks_event_reasons.active": f"{mask:#018x}"} for mask in masks])
    assert [tuple(reading.values[cause] for cause in CAUSES) for reading in readings] == list(masks.values())


def test_an_old_driver_is_asked_by_the_old_names_and_its_power_lags(read_nvidia):
    [reading] = read_nvidia([H100 | LOADED | {"power.draw": 321.5}], unknown=NEW_FIELDS)
    assert (reading.values["watts"], reading.values["power_cap"]) == (321.5, 1)
    assert reading.lag >= AVERAGE_LAG


def test_what_nvidia_smi_does_not_know_is_left_out(read_nvidia):
    lacking = H100 | {"clocks.sm": 1410, "power.draw": "[Not Supported]", "temperature.gpu": "nan"}
    sparse, sliced = read_nvidia([lacking, "oops, \xff", H100 | LOADED | {"mig.mode.current": "Enabled"}])
    assert {name: value for name, value in sparse.values.items() if value is not None} == {"clock_mhz": 1410}
    assert not sliced.values


def test_a_row_that_comes_late_reaches_further_back(read_nvidia):
    [reading] = read_nvidia([H100 | LOADED], seconds=PERIOD_SECONDS + 0.2)
    assert reading.lag >= INSTANT_LAG + 0.2


def amd_gpu(root, **hwmon):
    files = {"dev/kfd": "", "dev/dri/renderD128": "", "sys/class/drm/renderD128/device/gpu_busy_percent": "97\n"}
    files["sys/class/kfd/kfd/topology/nodes/1/properties"] = "gfx_target_version 90402\ndrm_render_minor 128\n"
    files |= {f"sys/class/drm/renderD128/device/hwmon/hwmon3/{name}": f"{value}\n" for name, value in hwmon.items()}
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    [gpu] = amd_gpus(root)
    return gpu


def metrics(revision, counters):
    """A gpu_metrics table of the kernel's layout, with these cycles and residencies."""
    header = struct.pack("<HBB", 0, 1, revision)
    if revision < 9:
        return (header + b"\xff" * (28 if revision == 6 else 36) + struct.pack("<6I", *counters)).ljust(1664, b"\xff")
    clocks = struct.pack("<Q8H", 1 << 24 | 2 << 20 | 32 << 10 | 8, *[2100] * 8)
    listed = (struct.pack("<QI", 4 << 20 | (9 + at) << 10 | 1, value) for at, value in enumerate(counters))
    return header + struct.pack("<i", 7) + clocks + b"".join(listed)


@pytest.mark.parametrize("revision", [6, 7, 8, 9])
def test_an_mi300s_throttling_is_the_growth_of_its_counters(tmp_path, revision):
    gpu = amd_gpu(tmp_path, power1_input=712_000_000, freq1_input=1_650_000_000, temp2_input=88000)
    sensors, readings = AmdSensors(tmp_path), []
    for counters in [(5000, 7, 900, 40, 0, 0), (5400, 7, 1300, 140, 0, 20), (10, 0, 0, 0, 0, 0)]:
        (gpu.device / "gpu_metrics").write_bytes(metrics(revision, counters))
        readings.append(sensors.read(gpu).values)
    plain = {"clock_mhz": 1650, "memory_clock_mhz": None, "watts": 712, "peak_celsius": 88, "busy": 0.97}
    assert readings == [plain, plain | dict(zip(CAUSES, (1, 0.25, 0), strict=True)), plain]


@pytest.mark.parametrize(
    ("bits", "celsius", "expected"),
    [(1 | 1 << 36, 60, (1, 0, 0)), (1 << 36, 105, (0, 1, 0)), (1 << 47, 60, (0, 0, 1)), (2**64 - 1, 60, (None,) * 3)],
)
def test_an_older_amd_gpu_has_averaged_power_and_status_bits(tmp_path, bits, celsius, expected):
    gpu = amd_gpu(tmp_path, power1_average=300_000_000, temp1_input=celsius * 1000)
    (gpu.device / "gpu_metrics").write_bytes(struct.pack("<HBB108xQ", 120, 1, 3, bits))
    reading = next(iter(AmdSensors(tmp_path)))
    assert tuple(map(reading.values.get, CAUSES)) == expected
    assert reading.values["watts"] == 300 and reading.lag >= AVERAGE_LAG


@pytest.mark.parametrize("table", [b"", b"\0\0\1\3", b"\0\0\1\7" + bytes(40), b"\0\0\1\x09" + b"\xff" * 99, bytes(999)])
def test_an_unknown_or_short_table_says_nothing_of_throttling(tmp_path, table):
    gpu = amd_gpu(tmp_path)
    (gpu.device / "gpu_metrics").write_bytes(table)
    assert not AmdSensors(tmp_path).read(gpu).values.keys() & set(CAUSES)


class Simulation:
    """A node's sampler on a clock of milliseconds. Its GPUs' power is the mean of the last 0.2 s."""

    def __init__(self, folder, gpus=1):
        self.drawn, self.gpus = [0], gpus
        self.sampler = GpuSampler(folder, clock=lambda: len(self.drawn) / 1000)

    def begin(self, name, ranks=(0,)):
        self.sampler.begin({"launch": name, "vendor": "cuda", "ranks": list(ranks)})

    def draw(self, watts, seconds):
        for _ in range(round(1000 * seconds)):
            self.drawn.append(watts)
            for number in range(self.gpus if len(self.drawn) % 330 == 0 else 0):
                values = {"watts": sum(self.drawn[-200:]) / 200}
                self.sampler.add(SensorReading(number, f"GPU-{number}abc", INSTANT_LAG, values))

    def end(self, name, steady, env=None, places=None):
        env = {"CUDA_VISIBLE_DEVICES": None} | (env or {})
        return self.sampler.end({"launch": name, "steady": steady, "env": env, "places": places})


@pytest.mark.parametrize(("turn", "told_apart"), [(2, True), (0.7, True), (0.3, False), (0.05, False)])
def test_five_launches_in_turns_get_their_own_power_or_say_that_it_is_not(tmp_path, turn, told_apart):
    node, powers = Simulation(tmp_path), {f"arm{at}": 300 + 100 * at for at in range(5)}
    for name in powers:
        node.begin(name)
        node.draw(900, 1)
        node.sampler.pause(name, 0, for_good=False)
    for _ in range(round(10 / turn)):
        for name, watts in powers.items():
            node.sampler.resume(name)
            node.draw(watts, turn)
            node.sampler.pause(name, 0, for_good=False)
            node.draw(80, 0.003)
    for name, watts in powers.items():
        [gpu] = node.end(name, (1.001, 100))
        assert gpu["steady"] == told_apart
        assert gpu["watts"] == watts or not told_apart


def test_time_with_a_parked_rank_or_another_launch_running_is_not_counted(tmp_path):
    node = Simulation(tmp_path)
    node.begin("a", ranks=(0, 1))
    node.draw(400, 3)
    node.sampler.pause("a", 1, for_good=False)
    node.draw(200, 3)
    node.sampler.resume("a")
    node.begin("b")
    node.draw(700, 3)
    assert [gpu["watts"] for gpu in node.end("a", (0, 100))] == [400]
    assert node.end("b", None) == []


@pytest.mark.parametrize(
    ("value", "places", "numbers"),
    [(None, None, [0, 1, 2, 3]), ("3,1", None, [3, 1]), ("GPU-2a", None, [2]), ("3,1,0", [1], [1]), ("", None, [])],
)
def test_only_the_launchs_own_gpus_count(tmp_path, value, places, numbers):
    node = Simulation(tmp_path, gpus=4)
    node.begin("a")
    node.draw(400, 1)
    assert [gpu["index"] for gpu in node.end("a", None, {"CUDA_VISIBLE_DEVICES": value}, places)] == numbers


def test_a_long_series_stays_small_and_keeps_its_window():
    series = SensorSeries()
    for second in range(20_000):
        series.add(second, second, {"watts": 900 if second < 1234 else 400, "peak_celsius": second % 70})
    figures = series.within(1234, 20_000).figures()
    assert (figures["watts"], figures["peak_celsius"]) == (400, 69)
    assert figures["samples"] > 20_000 - 1234 - 200
    assert len(series._stretches) <= 256
