"""One process of the trainer: python -m paceline.train [OPTIONS_JSON [TEXT_FILE [TIMELINE_FILE]]]"""

import json
import os
import sys
from pathlib import Path

import jax

from paceline.pipeline.schedules import PipelineError
from paceline.train.config import parse_config
from paceline.train.data import Corpus, reference_text
from paceline.train.engines.spmd import Whole
from paceline.train.errors import ConfigError
from paceline.train.flops import flops_per_token
from paceline.train.layout import batch_size, fewest_devices, lay_out
from paceline.train.loop import Completed, Engine, train
from paceline.train.ranks import join


def main(options: str = "{}", text_file: str | None = None, timeline_file: str | None = None) -> None:
    config = parse_config(json.loads(options))
    corpus = Corpus(config, (Path(text_file).read_bytes() if text_file else reference_text()).decode())
    batch = batch_size(config, join(pipelined=config.stages > 1, devices=fewest_devices(config)))
    layout = lay_out(config, jax.device_count(), batch=batch)
    staged = None
    if config.stages > 1:
        from paceline.train.engines.pipelined import Staged

        staged = Staged(config, layout)
        _say(f"pipeline: {staged.pipeline.schedule.name}, parts in each stage: {list(staged.pipeline.split)}")
    engine: Engine = staged or Whole(config, layout)
    for completed in train(config, engine, corpus, batch):
        _say(_step_line(completed, batch * config.seq_len, flops_per_token(config.shape, config.seq_len)))
    if staged and timeline_file:
        timelines = staged.timelines(corpus.batch(0, batch))
        if jax.process_index() == 0:
            Path(timeline_file).write_text(json.dumps(timelines))


def _say(line: str) -> None:
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def _step_line(completed: Completed, tokens: int, token_flops: float) -> str:
    rate = tokens / completed.seconds / jax.device_count()
    return (
        f"completed step: {completed.step}, seconds: {completed.seconds:.6f}, "
        f"TFLOP/s/device: {rate * token_flops / 1e12:.3f}, Tokens/s/device: {rate:.3f}, "
        f"total_weights: {tokens}, loss: {completed.loss:.4f}"
    ) + ("" if completed.eval_loss is None else f", eval_loss: {completed.eval_loss:.4f}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (ConfigError, PipelineError) as error:
        sys.stderr.write(f"error: {error}\n")
        sys.stderr.flush()
        os._exit(2)  # At a normal exit JAX would wait for the other processes.
