"""What an event in a trace was: its part of the step, and a name that survives compiling again."""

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
_HOLDERS = {"while", "conditional", "call"}
# Scopes that JAX adds, which would keep an operation from being found again under other settings.
_WRAPPERS = {"", "while", "body", "shard_map", "closed_call", "checkpoint", "rematted_computation"}


class Instruction(NamedTuple):
    # Its opcode and custom call, and the opcodes fused into it.
    codes: str = ""
    # JAX's name for it, with its scopes.
    source: str = ""


class Identity(NamedTuple):
    name: str
    part: Part


def read_module(module: Any) -> dict[str, Instruction]:
    bodies = {computation.id: computation.instructions for computation in module.computations}
    found = {}
    for instruction in (each for body in bodies.values() for each in body):
        inner = [each for id in instruction.calls if instruction.opcode == "fusion" for each in bodies.get(id, ())]
        codes = dict.fromkeys([instruction.opcode, instruction.target, *(each.opcode for each in inner)])
        # A fusion is named after its last operation, and its time goes to its product.
        main = next((each for each in inner if each.opcode == "dot" and each.metadata.op_name), instruction)
        found[instruction.name] = Instruction(" ".join(filter(None, codes)), main.metadata.op_name)
    return found


def identify(kernel: str, op: str, instruction: Instruction) -> Identity | None:
    plain = re.sub(r"([._]\d+|\.clone)+$", "", op or kernel.removesuffix(".kd"))[:120]
    if (instruction.codes or plain) in _HOLDERS:
        return None
    # The name of a fusion lists what is in it, and may mention what is next to it.
    signs = f"{kernel} {instruction.codes or op}"
    if _COMMUNICATION.search(signs) and "fusion" not in instruction.codes:
        return Identity(instruction.codes.partition(" ")[0] or plain, "exposed_communication")
    name = _readable(instruction.source) or plain
    if _ATTENTION_KERNEL.search(f"{signs} {op}") or _ATTENTION_SCOPE.search(instruction.source):
        return Identity(name, "attention")
    return Identity(name, "matmul" if _MATMUL.search(signs) else "other")


def _readable(source: str) -> str:
    """Such as `mlp/dot_general, backward`. Operations that XLA merged go by the first."""
    first = re.split("[:;]", source)[0]
    # A rematerialised part's backward pass names the scopes around it twice.
    once = re.sub(r"transpose\(jvp.*/(?=jvp\(.*/checkpoint/)", "", first)
    bare = re.sub(r"p?jit\([^()]*\)|(jvp|transpose|vmap)\(|[()]", "", once)
    scopes = [scope for scope in bare.split("/") if scope not in _WRAPPERS]
    phase = ", recomputed" if "rematted_computation" in first else ", backward" * ("transpose(jvp" in first)
    return "/".join(scopes)[-100:] + phase if scopes else ""
