"""Regressions that people really commit, as edits to the scripts in scripts/ and as options of MaxText.

No edit changes what is learnt, beyond rounding, so a finding about the loss would be wrong.
"""

import difflib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

SCRIPTS = Path(__file__).parent / "scripts"
# Every candidate has this before each file's first definition, so no line keeps its number.
HARMLESS = '''

# Notes for whoever tunes this next:
#   - Keep the sizes even, so that a batch divides among the devices.
#   - The seed is fixed, so two runs can be compared step by step.
def describe(name, value):
    """Word a setting for the log."""
    return f"{name} = {value!r}"
'''


class Edit(NamedTuple):
    old: str
    new: str
    file: str = "train.py"


@dataclass(frozen=True)
class Plant:
    name: str
    script: str
    # A finding of any of these kinds is right.
    kinds: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    # The edited lines are right, and so are the lines that hold one of these texts: they do the added work.
    also: tuple[str, ...] = ()
    # Where it is a regression, if not everywhere.
    only_on: Literal["cpu", "gpu"] | None = None
    # For both arms.
    env: dict[str, str] = field(default_factory=dict)
    # Of MaxText: what both arms add to the workload's options, and what the candidate changes.
    shared: dict[str, object] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)


def copy_script(script, folder):
    shutil.copytree(SCRIPTS / script, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def apply(plant, folder):
    """Turn a copy of the script into the candidate, and return the right places as pairs of file and line."""
    places, missing = set(), set(plant.also)
    for path in sorted(folder.glob("*.py")):
        text = path.read_text()
        at = min(text.find(start) for start in ("\n\ndef ", "\n\nclass ") if start in text)
        before = text = text[:at] + HARMLESS + text[at:]
        for edit in plant.edits:
            if edit.file == path.name:
                if text.count(edit.old) != 1:
                    raise ValueError(f"{plant.script}/{path.name} must have {edit.old!r} once, for {plant.name}")
                text = text.replace(edit.old, edit.new)
        path.write_text(text)

        lines = text.splitlines()
        kept = difflib.SequenceMatcher(None, before.splitlines(), lines, autojunk=False).get_matching_blocks()
        unedited = {block.b + offset for block in kept for offset in range(block.size)}
        for index, line in enumerate(lines):
            held = {each for each in plant.also if each in line}
            missing -= held
            if held or (index not in unedited and line and not line.startswith("import ")):
                places.add((path.name, index + 1))
    if missing:
        raise ValueError(f"{plant.script} has no line with {sorted(missing)}, for {plant.name}")
    return places


def after(line, added, file="train.py"):
    """Add lines after the one that ends so."""
    return Edit(f"{line}\n", f"{line}\n{added}\n", file)


def importing(module, before="tempfile", file="train.py"):
    return Edit(f"import {before}\n", f"import {module}\nimport {before}\n", file)


def metric(name, expression):
    return after('metrics = {"loss": loss}', f'    metrics["{name}"] = {expression}')


TWO_DEVICES = {"JAX_NUM_CPU_DEVICES": "2"}
PLAIN_CALL = "train_step(params, state, jax.device_put(batch, BY_EXAMPLE))"
FLAX_CALL = "train_step(model, optimizer, jax.device_put(batch, BY_EXAMPLE), smoothing)"
EQUINOX_CALL = "= make_step(model, opt_state, readings, lengths, decay)"

PLAIN = [
    Plant(
        "sort",
        "plain",
        ("operation",),
        (metric("top_5", "(jnp.argsort(scores)[..., -5:] == targets[..., None]).any(-1).mean()"),),
    ),
    Plant(
        "input",
        "plain",
        ("host",),
        (
            Edit(
                "    dropped = rng.random(tokens.shape) < 0.05\n",
                "    draws = rng.random(tokens.shape)\n"
                "    dropped = np.array([np.quantile([each], 0.5) < 0.05 for each in draws.flat])\n"
                "    dropped = dropped.reshape(tokens.shape)\n",
                "data.py",
            ),
        ),
    ),
    Plant(
        "recompile-shape",
        "plain",
        ("recompile",),
        (Edit("np.pad(tokens, ((0, 0), (0, padding))).astype", "tokens.astype", "data.py"),),
        also=(PLAIN_CALL,),
    ),
    Plant(
        "jit-in-loop",
        "plain",
        ("recompile",),
        (after(PLAIN_CALL, '        metrics["norm"] = jax.jit(lambda tree: jnp.linalg.norm(tree["up"]))(params)'),),
    ),
    Plant(
        "donation",
        "plain",
        ("donation",),
        (Edit("jax.jit(step, donate_argnums=(0, 1))", "jax.jit(step)"),),
        also=(PLAIN_CALL,),
    ),
    Plant(
        "float32",
        "plain",
        ("dtype",),
        (
            Edit('weights["up"].astype(DTYPE)', 'weights["up"]'),
            Edit("x + mlp(weights, x),", "x + mlp(weights, x).astype(DTYPE),"),
        ),
        also=("jax.nn.gelu(", 'hidden @ weights["down"]'),
        only_on="gpu",
    ),
    Plant(
        "fusion",
        "plain",
        ("operation",),
        (
            Edit(
                "    hidden = jax.nn.gelu(hidden)\n",
                "    keep = jax.lax.optimization_barrier\n"
                "    cubic = keep(keep(keep(hidden * hidden) * hidden) * 0.044715)\n"
                "    gate = keep(jnp.tanh(keep(keep(hidden + cubic) * 0.7978845608)))\n"
                "    hidden = keep(hidden * 0.5) * keep(1 + gate)\n",
            ),
        ),
        only_on="gpu",
    ),
    Plant(
        "all-gather",
        "plain",
        ("collective",),
        (
            Edit(
                """    hidden = norm(x) @ weights["up"].astype(DTYPE)\n    hidden = jax.nn.gelu(hidden)\n""",
                "    x = jax.lax.with_sharding_constraint(x, REPLICATED)\n"
                '    hidden = norm(x) @ weights["up"].astype(DTYPE)\n'
                "    hidden = jax.lax.with_sharding_constraint(hidden, REPLICATED)\n"
                "    hidden = jax.lax.with_sharding_constraint(jax.nn.gelu(hidden), REPLICATED)\n",
            ),
        ),
        also=("x = x + attention(",),
        only_on="cpu",
        env=TWO_DEVICES,
    ),
    Plant(
        "sync",
        "plain",
        ("host",),
        (after(PLAIN_CALL, '        assert np.isfinite(float(metrics["loss"])), "diverged"'),),
    ),
    Plant(
        "checkpoint",
        "plain",
        ("host",),
        (after(PLAIN_CALL, "        save((params, state))"),),
        also=("pickle.dump(", "tempfile.TemporaryFile("),
    ),
    Plant(
        "logging",
        "plain",
        ("host",),
        (
            importing("logging", before="pickle"),
            after(PLAIN_CALL, "        logging.debug(f\"embeddings: {np.asarray(params['embed'])[:1024].tolist()}\")"),
        ),
    ),
    Plant("garbage", "plain", ("host",), (importing("gc", before="pickle"), after(PLAIN_CALL, "        gc.collect()"))),
    Plant(
        "remat",
        "plain",
        ("operation",),
        (
            Edit("jax.lax.scan(layer,", "jax.lax.scan(jax.checkpoint(layer),"),
            Edit("= logits(params,", "= jax.checkpoint(logits)(params,"),
        ),
        also=("norm(x) @ ", "dot_product_attention(", "jax.nn.gelu(", "hidden @ ", "jax.lax.rsqrt("),
        only_on="gpu",
    ),
    Plant(
        "unrolled",
        "plain",
        ("compile",),
        (
            Edit(
                """    x, _ = jax.lax.scan(layer, x, {name: params[name] for name in ("qkv", "up", "down")})\n""",
                "    rows = jnp.split(x, len(x))\n"
                "    for index in range(LAYERS):\n"
                '        weights = {name: params[name][index] for name in ("qkv", "up", "down")}\n'
                "        rows = [layer(row, weights)[0] for row in rows]\n"
                "    x = jnp.concatenate(rows)\n",
            ),
        ),
    ),
    Plant(
        "start-up",
        "plain",
        ("startup",),
        (
            after(
                "rng = np.random.default_rng(0)",
                "    for _ in range(400):\n"
                "        assert read(np.random.default_rng(), batch, length, vocabulary).max() < vocabulary",
                "data.py",
            ),
        ),
        also=("time.sleep(",),
    ),
    Plant(
        "temporary",
        "plain",
        ("memory",),
        (metric("alike", 'jnp.corrcoef(params["embed"].reshape(4 * VOCABULARY, -1)).mean()'),),
    ),
    Plant(
        "attention",
        "plain",
        ("operation",),
        (Edit(', implementation="cudnn" if ON_GPU else None', ""),),
        only_on="gpu",
    ),
]

FLAX = [
    Plant("sort", "flax", ("operation",), (metric("median", "jnp.median(jnp.abs(grads.blocks[0].up.kernel[...]))"),)),
    Plant(
        "input",
        "flax",
        ("host",),
        (
            Edit(
                "    return (images - images.mean()) / images.std()",
                "    pixels, mean, deviation = images.reshape(-1, 3), images.mean(), images.std()\n"
                "    scaled = [np.clip((pixel - mean) / deviation, -9, 9) for pixel in pixels]\n"
                "    return np.stack(scaled).reshape(images.shape)",
                "data.py",
            ),
        ),
    ),
    Plant(
        "recompile-static",
        "flax",
        ("recompile",),
        (Edit('"optimizer"))', '"optimizer"), static_argnames="smoothing")'),),
        also=(FLAX_CALL,),
    ),
    Plant(
        "donation",
        "flax",
        ("donation",),
        (Edit('@nnx.jit(donate_argnames=("model", "optimizer"))', "@nnx.jit"),),
        also=(FLAX_CALL,),
    ),
    Plant(
        "float32",
        "flax",
        ("dtype",),
        (Edit('"param_dtype": jnp.bfloat16, ', ""),),
        also=("self.attention(", "self.up(", "self.down(", "self.embed(", "optimizer.update("),
    ),
    Plant(
        "all-gather",
        "flax",
        ("collective",),
        (after("for block in self.blocks:", "            x = jax.lax.with_sharding_constraint(x, REPLICATED)"),),
        also=("x = self.embed(",),
        only_on="cpu",
        env=TWO_DEVICES,
    ),
    Plant("checkpoint", "flax", ("host",), (Edit("np.savez(", "np.savez_compressed("),)),
    Plant(
        "logging",
        "flax",
        ("host",),
        (
            importing("logging"),
            after(FLAX_CALL, '        logging.debug(f"step {number}: {model} {optimizer}")'),
        ),
    ),
    Plant(
        "garbage",
        "flax",
        ("host",),
        (importing("gc"), after(FLAX_CALL, "        if number % 4 == 0:\n            gc.collect()")),
    ),
    Plant(
        "start-up",
        "flax",
        ("startup",),
        (
            after(
                'model = Classifier(nnx.Rngs(jax.random.key(0, impl="unsafe_rbg")))',
                "    sample = zip(range(8000), data.batches(BATCH), strict=False)\n"
                '    print("median pixel", np.mean([np.median(batch["image"]) for _, batch in sample]))',
            ),
        ),
    ),
    Plant(
        "temporary",
        "flax",
        ("memory",),
        (metric("alike", "jnp.corrcoef(batch['image'].reshape(-1, 8)).max()"),),
    ),
]

EQUINOX = [
    Plant("sort", "equinox", ("operation",), (metric("spike", "jnp.quantile(jnp.abs(grads.up.weight), 0.99)"),)),
    Plant(
        "input",
        "equinox",
        ("host",),
        (
            after(
                "readings = read(rng, batch, length)",
                "            limits = np.apply_along_axis(np.quantile, 1, readings, [0, 1]).astype(np.float32)\n"
                "            readings = np.clip(readings, limits[:, :1], limits[:, 1:])",
                "data.py",
            ),
        ),
    ),
    Plant(
        "recompile-shape",
        "equinox",
        ("recompile",),
        (after("enumerate(data.batches(BATCH, LENGTH), 1):", "        readings = readings[:, : lengths.max()]"),),
        also=(EQUINOX_CALL,),
    ),
    Plant(
        "recompile-static",
        "equinox",
        ("recompile",),
        (Edit("jnp.asarray(0.99 ** (number // 8))", "0.99 ** (number // 8)"),),
        also=(EQUINOX_CALL,),
    ),
    Plant(
        "donation",
        "equinox",
        ("donation",),
        (Edit('@eqx.filter_jit(donate="all")', "@eqx.filter_jit"),),
        also=(EQUINOX_CALL,),
    ),
    Plant(
        "float64",
        "equinox",
        ("dtype",),
        (
            Edit(
                "    for number, (readings",
                '    jax.config.update("jax_enable_x64", True)\n    for number, (readings',
            ),
            Edit(" / 4).astype(np.float32)", " / 4)", "data.py"),
        ),
        also=("self.cell(reading", "jax.vmap(self.up)", "jax.nn.gelu(", "jax.vmap(self.down)"),
    ),
    Plant(
        "fusion",
        "equinox",
        ("operation", "memory"),
        (
            after(
                "gaps = rows[:, None] - rows[None]",
                "    gaps = jax.lax.cond(jnp.isnan(rows).any(), jnp.nan_to_num, lambda same: same, gaps)",
            ),
        ),
        also=("gaps = rows[", "(gaps**2).sum("),
    ),
    Plant(
        "checkpoint",
        "equinox",
        ("host",),
        (
            importing("json"),
            Edit(
                "eqx.tree_serialise_leaves(file, model)",
                "file.write(json.dumps([leaf.tolist() for leaf in jax.tree.leaves(model)], indent=1).encode())",
            ),
        ),
    ),
    Plant(
        "remat",
        "equinox",
        ("operation",),
        (
            Edit("jax.lax.scan(advance,", "jax.lax.scan(jax.checkpoint(advance),"),
            Edit("jax.vmap(model)(", "eqx.filter_checkpoint(jax.vmap(model))("),
        ),
        also=("self.cell(reading", "jax.vmap(self.up)", "jax.nn.gelu("),
    ),
    Plant(
        "unrolled",
        "equinox",
        ("compile",),
        (
            Edit(
                "        _, states = jax.lax.scan(advance, jnp.zeros(WIDTH, readings.dtype), readings)\n",
                "        states = [jnp.zeros(WIDTH, readings.dtype)]\n"
                "        for index in range(len(readings)):\n"
                "            states.append(advance(states[-1], readings[index])[0])\n"
                "        states = jnp.stack(states[1:])\n",
            ),
        ),
        also=("self.cell(reading",),
    ),
]

# Over the options of the workload llama-tiny-maxtext.
SMALL_MAXTEXT = {
    "base_num_decoder_layers": 2,
    "vocab_size": 256,
    "max_target_length": 128,
    "per_device_batch_size": 2,
    "steps": 30,
}
NARROW = {"base_emb_dim": 64, "base_mlp_dim": 64, "base_num_query_heads": 2, "base_num_kv_heads": 2, "head_dim": 16}

MAXTEXT = [
    Plant("float32", "maxtext", ("dtype",), shared={"weight_dtype": "bfloat16"}, options={"weight_dtype": "float32"}),
    Plant("remat", "maxtext", ("operation",), options={"remat_policy": "full"}),
    Plant(
        "unrolled",
        "maxtext",
        ("compile",),
        shared=NARROW | {"scan_layers": True, "base_num_decoder_layers": 12},
        options={"scan_layers": False},
    ),
    Plant(
        "all-gather",
        "maxtext",
        ("collective",),
        only_on="cpu",
        env=TWO_DEVICES,
        shared=NARROW
        | {
            "base_num_decoder_layers": 4,
            "per_device_batch_size": 16,
            "max_target_length": 32,
            "ici_data_parallelism": 2,
            "ici_fsdp_parallelism": 1,
        },
        options={"ici_data_parallelism": 1, "ici_tensor_parallelism": 2},
    ),
    Plant(
        "checkpoint",
        "maxtext",
        ("host",),
        options={"enable_checkpointing": True, "checkpoint_period": 5, "async_checkpointing": False},
    ),
]

PLANTS = [*PLAIN, *FLAX, *EQUINOX, *MAXTEXT]
