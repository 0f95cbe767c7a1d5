"""Suites in an image, and with a swapped library."""

import sys
from pathlib import Path

import libraries as parts
import pytest
from containers import base_image, podman  # noqa: F401

pytestmark = pytest.mark.full
# Where pytest is, for a Python that has no packages.
SITE = str(Path(pytest.__file__).parents[1])


def test_the_suite_runs_with_the_images_python(project, gate_suite, base_image):  # noqa: F811
    project(test_a=f"import sys\ndef test_inside(): assert not os.path.exists({sys.executable!r})")
    stack = {"image": base_image, "mounts": [f"{SITE}:/site:ro"], "env": {"PYTHONPATH": "/site"}}
    result = gate_suite(baseline=stack, cluster={"runtime": "podman"})
    assert (result.verdict, result.tests.passed) == ("pass", 2), result.reasons


@pytest.mark.parametrize(
    ("body", "verdict", "words"),
    [("rocm_sdk.load()", "pass", "librccl.so.1: candidate"), ("pass", "invalid", "never loaded")],
)
def test_a_swap_counts_only_if_the_tests_load_it(project, gate_suite, tmp_path, body, verdict, words):
    project(test_a=f"import rocm_sdk\ndef test_library(): {body}")
    env = parts.rocm_environment(tmp_path / "env")
    parts.write(env / parts.SITE / "pytest.pth", SITE)
    library = str(parts.artifact(tmp_path / "build"))
    result = gate_suite(baseline={"python": str(env / "bin/python")}, candidate={"libraries": [library]})
    assert result.verdict == verdict, result.reasons
    assert words in " ".join([*result.reasons, *result.notes])
