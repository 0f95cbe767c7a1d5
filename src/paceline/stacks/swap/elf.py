"""What the dynamic loader reads in a library or a program."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from paceline.records.swap import SearchPath
from paceline.stacks.swap.scan import MAGIC

_STB_GLOBAL = 1


class ElfError(Exception):
    """A file cannot be read as ELF. The text finishes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Elf:
    file: Path
    machine: str
    # The file's name, if it declares none.
    soname: str
    is_library: bool
    build_id: str | None
    needed: tuple[str, ...]
    search_path: SearchPath | None
    # Symbol versions, such as GLIBC_2.38: those it defines, and those it asks of each needed library.
    versions: frozenset[str]
    versions_needed: dict[str, frozenset[str]]
    # Whether its GPU kernels are kept outside it.
    uses_kpack: bool


def read_elf(path: Path) -> Elf:
    try:
        with path.open("rb") as file:
            if file.read(4) != MAGIC:
                raise ElfError("is not an ELF file")
            return _parse(path, ELFFile(file))
    except OSError as error:
        raise ElfError(f"cannot be read ({error.strerror})") from None
    # The parser meets a damaged file's offsets and counts unchecked, and fails in many ways.
    except (ELFError, ConstructError, ValueError, OverflowError, AssertionError, AttributeError, TypeError):
        raise ElfError("is a damaged or truncated ELF file") from None


def _parse(path: Path, elf: Any) -> Elf:
    sections = list(elf.iter_sections())
    kinds = {section["sh_type"]: section for section in sections}
    if "SHT_DYNAMIC" not in kinds:
        raise ElfError("has no dynamic section, as with an object file or split debug symbols")
    entries = list(kinds["SHT_DYNAMIC"].iter_tags())
    tags = {tag.entry.d_tag: tag for tag in entries}
    notes = [
        note
        for section in sections
        if section["sh_type"] == "SHT_NOTE" and section.name == ".note.gnu.build-id"
        for note in section.iter_notes()
    ]
    defined = kinds["SHT_GNU_verdef"].iter_versions() if "SHT_GNU_verdef" in kinds else ()
    needed = kinds["SHT_GNU_verneed"].iter_versions() if "SHT_GNU_verneed" in kinds else ()
    names = {section.name for section in sections}
    return Elf(
        file=path,
        machine=f"{elf.elfclass}-bit {elf.get_machine_arch().replace('x64', 'x86-64')}",
        soname=tags["DT_SONAME"].soname if "DT_SONAME" in tags else path.name,
        is_library="DT_SONAME" in tags or ".interp" not in names,
        build_id=notes[0]["n_desc"] if notes else None,
        needed=tuple(tag.needed for tag in entries if tag.entry.d_tag == "DT_NEEDED"),
        search_path=_search_path(tags),
        versions=frozenset(next(aliases).name for _, aliases in defined),
        versions_needed={file.name: frozenset(one.name for one in wanted) for file, wanted in needed},
        uses_kpack=".rocm_kpack_ref" in names,
    )


def _search_path(tags: dict[str, Any]) -> SearchPath | None:
    # The loader ignores an RPATH that stands beside a RUNPATH.
    if "DT_RUNPATH" in tags:
        return SearchPath(tag="RUNPATH", text=tags["DT_RUNPATH"].runpath)
    return SearchPath(tag="RPATH", text=tags["DT_RPATH"].rpath) if "DT_RPATH" in tags else None


def symbols(path: Path, *, defined: bool) -> set[str]:
    """Read the dynamic symbols that a file defines, or else those that it cannot do without.

    pyelftools takes milliseconds for every ten symbols, so this reads the table directly (64-bit, little-endian).
    """
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        table = elf.get_section_by_name(".dynsym")
        if table is None or elf.elfclass != 64 or not elf.little_endian:
            return set()
        names = table.stringtable.data()
        entries = struct.iter_unpack("<IBxH16x", table.data())
        if defined:
            offsets = [at for at, _, section in entries if section]
        else:
            offsets = [at for at, info, section in entries if not section and info >> 4 == _STB_GLOBAL]
        return {names[at : names.find(b"\0", at)].decode(errors="replace") for at in offsets}
