from typing import NamedTuple


class CodeFile(NamedTuple):
    path: str
    name: str
    module: str
    text: str
