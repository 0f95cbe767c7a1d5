"""Checks of the checkpoint and export folders, which need neither Orbax nor JAX."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paceline.train.config import Config
from paceline.train.errors import ConfigError
from paceline.train.hub import read_json

FORMAT = 1


def saved_steps(folder: Path) -> list[int]:
    """The numbers of a folder's checkpoints. Orbax gives a checkpoint its number only once it is whole."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Give a folder for the checkpoints.", option="checkpoint")
    return [int(path.name) for path in folder.glob("*") if path.name.isdecimal() and path.is_dir()]


def run_identity(config: Config, batch: int | None) -> dict[str, Any]:
    """The settings that must stay the same for a run to resume, as a checkpoint stores them."""
    shape = {name: value for name, value in asdict(config.shape).items() if name != "context"}
    same = {name: getattr(config, name) for name in ("seq_len", "seed", "lora_rank", "lora_alpha")}
    # A LoRA checkpoint means nothing on another base. A folder may have moved.
    same["base"] = Path(config.pretrained).name if config.lora_rank and config.pretrained else None
    if batch:
        same["batch"] = batch
    return dict(json.loads(json.dumps({"format": FORMAT, **shape, **same})))


def check_same_run(folder: Path, now: dict[str, Any]) -> None:
    """Refuse a folder whose latest checkpoint was saved with another `run_identity` than `now`."""
    if not (steps := saved_steps(folder)):
        return
    latest = folder / str(max(steps))
    try:
        saved = read_json(latest / "run" / "metadata", option="checkpoint")
    except ConfigError:
        raise ConfigError(
            f"{latest} is damaged, or is not this trainer's checkpoint. Move it away, or give another folder.",
            option="checkpoint",
        ) from None
    changed = [f"{name} {saved[name]} (now {now[name]})" for name in now if saved.get(name, now[name]) != now[name]]
    if changed:
        raise ConfigError(
            f"{latest} was saved with {', '.join(changed)}. Set that again, or give another folder. "
            "The text follows from data, tokenizer and eval_every.",
            option="checkpoint",
        )


def check_outputs(config: Config) -> None:
    """Refuse now what would be overwritten, or fail only after the training."""
    if config.export and (folder := Path(config.export)).exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is never overwritten. Give a new folder.", option="export")
    outputs = {name: Path(path).resolve() for name in ("checkpoint", "export") if (path := getattr(config, name))}
    for name, path in outputs.items():
        if not os.access(nearest := next(each for each in (path, *path.parents) if each.exists()), os.W_OK | os.X_OK):
            raise ConfigError(f"cannot write in {nearest}. Give another folder.", option=name)
    if len(outputs) == 2 and outputs["checkpoint"].is_relative_to(outputs["export"]):
        raise ConfigError("the checkpoints would be inside it. Give each its own folder.", option="export")
    if config.checkpoint and (done := max(saved_steps(Path(config.checkpoint)), default=0)) >= config.steps:
        raise ConfigError(
            f"{config.checkpoint} has done {done} steps, and steps is {config.steps}. Raise steps to go on.",
            option="steps",
        )
