"""Classifies a trace's events: each gets its part of the step, and a name that survives compiling again."""

import re
from typing import Any, NamedTuple

from paceline.records.profile import Part

_COMMUNICATION = re.compile(
    r"[nr]ccl|mscclKernel|nvshmem|all[-_]?(reduce|gather)|reduce[-_]?scatter|all[-_]to[-_]all"
    r"|collective[-_](permute|broadcast)|\b(psum|pmax|pmin|ppermute|send|recv)(\b|_)",
    re.I,
)
_ATTENTION_KERNEL = re.compile(r"fmha|flash|fused_attn|attn_(fwd|bwd)|sdpa|splash", re.I)
# The scopes of the built-in trainer, MaxText and JAX. Projections are outside them.
_ATTENTION_SCOPE = re.compile(r"attention_(core|op)|apply_attention|dot_product_attention|fused_attn")
_MATMUL = re.compile(
    r"gemm|matmul|cublas|hipblas|Cijk_|nvjet|cutlass|xmma|\b(ragged-)?dot(_general)?\b|conv(olution)?\b|\$conv"
)
# Their time is that of the operations inside them.
_CONTROL_FLOW = {"while", "conditional", "call"}
# Scopes that JAX adds, which would keep an operation from being found again under other settings.
_JAX_SCOPES = {"", "while", "body", "shard_map", "closed_call", "checkpoint", "rematted_computation"}


class Instruction(NamedTuple):
    """What the compiled program says about one HLO instruction."""

    # Its opcode and custom call, and the opcodes fused into it.
    opcodes: str = ""
    # JAX's name for it, with its scopes.
    source: str = ""


class Identity(NamedTuple):
    """The name and the part of the step under which an event is counted."""

    name: str
    part: Part


def read_module(module: Any) -> dict[str, Instruction]:
    """An HLO module's instructions, by name."""
    bodies = {computation.id: computation.instructions for computation in module.computations}
    found = {}
    for instruction in (each for body in bodies.values() for each in body):
        inner = [each for id in instruction.calls if instruction.opcode == "fusion" for each in bodies.get(id, ())]
        opcodes = dict.fromkeys([instruction.opcode, instruction.target, *(each.opcode for each in inner)])
        # A fusion is named after its last operation, and its time goes to its matrix product.
        main = next((each for each in inner if each.opcode == "dot" and each.metadata.op_name), instruction)
        found[instruction.name] = Instruction(" ".join(filter(None, opcodes)), main.metadata.op_name)
    return found


def identify(kernel: str, op: str, instruction: Instruction) -> Identity | None:
    """Name and classify an event, or return None for control flow."""
    plain = re.sub(r"([._]\d+|\.clone)+$", "", op or kernel.removesuffix(".kd"))[:120]
    if (instruction.opcodes or plain) in _CONTROL_FLOW:
        return None
    # The name of a fusion lists what is in it, and may mention what is next to it.
    keywords = f"{kernel} {instruction.opcodes or op}"
    if _COMMUNICATION.search(keywords) and "fusion" not in instruction.opcodes:
        return Identity(instruction.opcodes.partition(" ")[0] or plain, "exposed_communication")
    name = _readable_name(instruction.source) or plain
    if _ATTENTION_KERNEL.search(f"{keywords} {op}") or _ATTENTION_SCOPE.search(instruction.source):
        return Identity(name, "attention")
    return Identity(name, "matmul" if _MATMUL.search(keywords) else "other")


def _readable_name(source: str) -> str:
    """Shorten JAX's name to one like `mlp/dot_general, backward`. Operations that XLA merged go by the first."""
    first = re.split("[:;]", source)[0]
    # A rematerialised part's backward pass names the scopes around it twice.
    once = re.sub(r"transpose\(jvp.*/(?=jvp\(.*/checkpoint/)", "", first)
    bare = re.sub(r"p?jit\([^()]*\)|(jvp|transpose|vmap)\(|[()]", "", once)
    scopes = [scope for scope in bare.split("/") if scope not in _JAX_SCOPES]
    if not scopes:
        return ""
    name = "/".join(scopes)[-100:]
    if "rematted_computation" in first:
        return f"{name}, recomputed"
    return f"{name}, backward" if "transpose(jvp" in first else name
