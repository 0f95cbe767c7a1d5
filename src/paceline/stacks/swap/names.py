"""How the names of one library relate to each other."""

import re


def family(soname: str) -> str:
    """The name without its version: librccl.so for librccl.so.1."""
    return re.sub(r"\.so(\.\d[\w.]*)$", ".so", soname)
