"""Takes secrets out of the source that a run keeps."""

import re

from paceline.agent.masking import HIDDEN, Masker

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_STRING_OR_COMMENT = re.compile(r"""#.*|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_SPEAKS_OF_SECRETS = re.compile(
    r"pass(word|wd|phrase)|pwd|secret|token(?![a-z])|(api|access|private)_?key|key\s*=\s*[\"']|auth(?!or\b)|bearer|login"
    r"|credential|webhook",
    re.I,
)
# Keys have letters and digits mixed. A name has its digits at its end, as `bfloat16` does.
_MIXED_WORD = re.compile(r"(?<![\w+/-])(?=[\w+/-]*?\d[\w+/-]*?[A-Za-z])(?=[\w+/-]*?[A-Za-z])[\w+/-]{10,}")
# Outside a string of one line, as in a longer one, only an unbroken run counts.
_MIXED_RUN = re.compile(r"(?<![^\W_])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{24,}")
_LONGEST_LINE = 1000


def hide_secrets(code: str, mask: Masker) -> str:
    """Return source code without whatever is or may be a secret. Every line keeps its number."""
    if _PRIVATE_KEY.search(code):
        return ""
    lines, is_continued = [], False
    for line in (line[:_LONGEST_LINE] for line in mask(code).split("\n")):
        is_suspect = is_continued or bool(_SPEAKS_OF_SECRETS.search(line))
        is_continued = is_suspect and line.rstrip().endswith(("(", "[", "{", "=", "\\"))
        lines.append(_MIXED_RUN.sub(HIDDEN, _STRING_OR_COMMENT.sub(_hide_whole if is_suspect else _hide_words, line)))
    return "\n".join(lines)


def _hide_whole(found: re.Match[str]) -> str:
    mark = found[0][0]
    return f"# {HIDDEN}" if mark == "#" else f"{mark}{HIDDEN}{mark}"


def _hide_words(found: re.Match[str]) -> str:
    return _MIXED_WORD.sub(HIDDEN, found[0])
