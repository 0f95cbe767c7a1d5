import itertools
import runpy

import jax
import pytest

from paceline.agent.usage import program_bytes
from paceline.explain.code import Code, CodeFile
from paceline.explain.findings.assemble import explain
from paceline.explain.hlo.text import parse_program
from paceline.explain.recording import Recording

MODEL = """\
import jax
import jax.numpy as jnp


def layer(x, weight):
    hidden = x @ weight.astype(jnp.bfloat16)
    return jnp.tanh(hidden).astype(jnp.bfloat16), None


def logits(params, batch):
    x, _ = jax.lax.scan(layer, batch, params)
    return x.astype(jnp.float32)


def update(params, batch):
    gradients = jax.grad(lambda params: logits(params, batch).mean())(params)
    return params - gradients


step = jax.jit(update, donate_argnums=0)
arguments = jnp.ones((3, 128, 128)), jnp.ones((256, 128), jnp.bfloat16)
"""


@pytest.fixture
def script(tmp_path):
    """Runs MODEL with some edits, each time from a file of its own. Returns the file and its globals."""
    numbers = itertools.count()

    def run(*edits):
        text, path = MODEL, tmp_path / str(next(numbers)) / "train.py"
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        path.parent.mkdir()
        path.write_text(text)
        # A library function that was traced before keeps the lines of its first caller.
        jax.clear_caches()
        return path, runpy.run_path(str(path))

    return run


@pytest.fixture
def record(script):
    """Compiles MODEL with some edits, and returns what a launch would keep of it."""

    def compiled(*edits):
        path, names = script(*edits)
        executable = names["step"].lower(*names["arguments"]).compile().runtime_executable()
        program = parse_program(executable.hlo_modules()[0].to_string().splitlines())
        code = Code([CodeFile(str(path), "train.py", "__main__", path.read_text())])
        return Recording(code, program, program, program_bytes(executable))

    return compiled


@pytest.fixture
def findings():
    def compare(baseline, candidate, question=None):
        return explain({"baseline": baseline, "candidate": candidate}, question).findings

    return compare
