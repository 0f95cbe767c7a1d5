"""How the names of one library relate to each other."""

import re


def family(soname: str) -> str:
    """The name without its version: librccl.so for librccl.so.1."""
    return re.sub(r"\.so(\.\d[\w.]*)$", ".so", soname)


def named_like_library(name: str) -> bool:
    return ".so" in name and bool(re.search(r"\.so(\.|$)", name)) and not name.endswith((".debug", ".py"))
