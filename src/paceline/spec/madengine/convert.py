"""Makes a workload of one model card, and lists what that leaves behind."""

import glob
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.records.errors import InputError, suggest
from paceline.records.phrases import first_few
from paceline.spec.madengine.cards import ModelCard
from paceline.spec.madengine.settings import card_settings

RUNNER = "run_model.py"
# What is asked of a cluster for a model that takes all of a node's GPUs, as for the catalog's workloads.
WHOLE_NODE = 8

_SET_BY_RUNNER = {
    *("MAD_MODEL_NAME", "MAD_OUTPUT_CSV", "MAD_RUNTIME_NGPUS", "MAD_SYSTEM_NGPUS", "MAD_GPU_VENDOR"),
    *("MAD_SYSTEM_GPU_ARCHITECTURE", "MAD_MULTI_NODE_RUNNER"),
}
_LAUNCHERS_ACROSS_NODES = ("", "torchrun", "megatron", "megatron-lm", "torchtitan", "primus")
_MAX_SCRIPT_CHARACTERS = 1 << 20


class ConvertedCard(NamedTuple):
    card: ModelCard
    # The spec's `workload` section.
    workload: dict[str, Any]
    secrets: list[str]
    # By the card's field: what is not carried over, and what to do about it.
    notes: dict[str, str]


def convert(card: ModelCard, name: str, *, root: Path, out: Path) -> ConvertedCard:
    """Convert a card for a spec in `out`. Raises InputError if no spec can run it."""
    if card.distributed.launcher.replace("-", "_") == "slurm_multi":
        raise InputError(
            "Its script starts containers of its own through Slurm, which no arm's stack would reach. "
            "Write a spec whose command is what one node runs."
        )
    words = (card.scripts, card.args, card.url, card.multiple_results, card.distributed.launcher)
    if any("\0" in text for text in (*words, *card.log_error_patterns, *card.log_error_benign_patterns)):
        raise InputError("It holds a null character, which no command can. Remove that, and import again.")
    settings = card_settings(card)
    folder, program, script = _entry_point(card.scripts)
    tree, inside = _script_tree(root, folder)
    # A launch's private copy has those folders outside the spec's that the command names by a relative path.
    options = [f"--scripts={os.path.relpath(tree, out)}", f"--folder={inside}", *_runner_options(card)]
    if card.url:
        options.append(f"--checkout={os.path.relpath(root / _checkout(card), out)}")
    if tree in out.parents and not any(Path(each, ".git").exists() for each in (tree, *tree.parents)):
        raise InputError(f"A launch cannot copy {tree}, as the specs are inside it. Give an --out that is outside it.")
    workload = {
        "name": name,
        "description": ", ".join(filter(None, (card.training_precision, card.owner and f"owned by {card.owner}"))),
        "command": ["python", RUNNER, *options, "--", program, script.replace("$", "$$"), *settings.args],
        "hook": "auto",
        "env": {"MAD_MODEL_NAME": card.name} | settings.env,
        "gpus": WHOLE_NODE if card.gpus is None else card.gpus,
        "nodes": card.nodes if card.nodes > 1 else None,
    }
    notes = {
        **dict(_script_notes(root, posixpath.join(folder, script), {*settings.env, *settings.secrets})),
        **dict(_stack_notes(card, root)),
        **settings.notes,
        **dict(_cluster_notes(card)),
        **dict(_unknown_fields(card)),
    }
    return ConvertedCard(card, {key: value for key, value in workload.items() if value}, settings.secrets, notes)


def _entry_point(scripts: str) -> tuple[str, str, str]:
    """Return the folder that is copied, the interpreter, and the script in that folder."""
    if not scripts.endswith((".sh", ".slurm", ".py")):
        return scripts, "bash", "run.sh"
    folder, script = posixpath.split(scripts)
    return folder or ".", "python3" if script.endswith(".py") else "bash", re.sub(r"^-", "./-", script)


def _script_tree(root: Path, folder: str) -> tuple[Path, str]:
    """Split a script's folder into the root's `scripts`, whose other folders it may read, and the rest."""
    path = Path(os.path.normpath(root / folder))
    if root not in path.parents:
        return path, "."
    first, *rest = path.relative_to(root).parts
    return root / first, "/".join(rest) or "."


def _checkout(card: ModelCard) -> str:
    """Name the folder that the card's repository is cloned to."""
    name = re.split(r"[/:@]", re.split(r"[?#]", card.url)[0].rstrip("/"))[-1].removesuffix(".git")
    return name if name.strip(".") else "checkout"


def _runner_options(card: ModelCard) -> Iterator[str]:
    if card.gpus:
        yield f"--gpus={card.gpus}"
    if card.distributed.launcher:
        yield f"--launcher={card.distributed.launcher.replace('_', '-')}"
    if card.multiple_results:
        yield f"--results={card.multiple_results}"
    if not card.log_error_pattern_scan:
        yield "--no-error-scan"
    yield from (f"--error={text}" for text in card.log_error_patterns if text)
    yield from (f"--benign={text}" for text in card.log_error_benign_patterns if text)


def _script_notes(root: Path, script: str, given: set[str]) -> Iterator[tuple[str, str]]:
    """Say if the script is missing, or reads variables of madengine's that it will not get."""
    text = None
    with suppress(OSError, ValueError):
        if (root / script).is_file():
            with (root / script).open(errors="replace") as file:
                text = file.read(_MAX_SCRIPT_CHARACTERS)
    if text is None:
        yield "scripts", f"There is no {script} in {root}. Put it there, or import the models.json of a whole checkout."
        return
    read = set(re.findall(r"""(?:\$\{?|["'])(MAD_\w+)""", text))
    if unset := sorted(read - set(re.findall(r"\b(MAD_\w+)=", text)) - _SET_BY_RUNNER - given):
        remedy = "Set what it needs under baseline.env, and name tokens under baseline.secrets."
        yield "scripts", f"The script reads {first_few(unset)}, which Paceline does not set. {remedy}"


def _stack_notes(card: ModelCard, root: Path) -> Iterator[tuple[str, str]]:
    """Say what the user must fetch, build or mount."""
    if card.dockerfile:
        found = []
        with suppress(OSError, ValueError):
            found = sorted(glob.glob(f"{glob.escape(card.dockerfile)}.*", root_dir=root))  # noqa: PTH207
        files = " or ".join(found[:4]) or f"{card.dockerfile}.*"
        remedy = f"Build {files} in the context {card.dockercontext}, and set baseline.image."
        yield "dockerfile", f"No image is built, so the script runs on the host. {remedy}"
    if card.url:
        clone = shlex.join(["git", "clone", "--recursive", "--", card.url, str(root / _checkout(card))])
        yield "url", f"Nothing is cloned. Do it once: {clone}"
    if card.data:
        remedy = (
            "Put it on the nodes, set MAD_DATAHOME under baseline.env and, for an image, add it to baseline.mounts."
        )
        yield "data", f"'{card.data}' is not fetched. {remedy}"
    if card.cred:
        remedy = "Export the variables that the script takes from it, and name them under baseline.secrets."
        yield "cred", f"credential.json is not read. {remedy}"
    if card.additional_docker_run_options:
        remedy = "Give volumes as baseline.mounts, variables as baseline.env, and others as cluster.container_options."
        yield "additional_docker_run_options", f"They are left out. {remedy}"


def _cluster_notes(card: ModelCard) -> Iterator[tuple[str, str]]:
    if card.gpus is None:
        yield "n_gpus", f"It uses all of a node's GPUs, and asks a cluster for {WHOLE_NODE}. cluster.gpus changes that."
    if card.nodes > 1:
        yield "nnodes", f"Its {card.nodes} nodes are all this machine until you set cluster.kind, as to slurm."
    if card.nodes > 1 and (launcher := card.distributed.launcher) not in _LAUNCHERS_ACROSS_NODES:
        remedy = "Have the script join the nodes by NODE_RANK, NNODES and MASTER_ADDR."
        yield "distributed.launcher", f"{launcher} is not set up across nodes. {remedy}"
    if card.skip_gpu_arch:
        yield "skip_gpu_arch", f"It is never skipped. Do not run it, or a suite with it, on {card.skip_gpu_arch}."
    if keys := list(card.slurm.model_extra or ()):
        remedy = "Set cluster.kind to slurm, with the site's keys under cluster and the time as gate.budget."
        yield "slurm", f"Left out: {first_few(keys)}. {remedy}"
    if keys := list(card.distributed.model_extra or ()):
        yield "distributed", f"Left out: {first_few(keys)}. Give the script what it needs under baseline.env."


def _unknown_fields(card: ModelCard) -> Iterator[tuple[str, str]]:
    for field in list(card.model_extra or ())[:20]:
        hint = suggest(field[:100], ModelCard.model_fields)
        remedy = hint if hint.startswith("Did") else "If the script depends on it, add it to the spec."
        yield field[:100], f"This field is not known, and is left out. {remedy}"
