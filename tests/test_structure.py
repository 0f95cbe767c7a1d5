"""The rules of the source's layout that import-linter cannot express."""

import re
from collections import Counter

from support import ROOT

SOURCE = ROOT / "src/paceline"
FILES = [path for path in SOURCE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
CODE = {path.relative_to(SOURCE): path.read_text() for path in FILES if path.suffix == ".py"}


def test_only_the_commands_have_a_folder_of_over_20_files():
    sizes = Counter(path.parent.name for path in FILES if path.parent != SOURCE / "cli")
    assert sizes.most_common(1)[0][1] <= 20, sizes.most_common(1)


def test_no_two_classes_have_the_same_name():
    names = Counter(name for code in CODE.values() for name in re.findall(r"^class (\w+)", code, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_clusters_know_slurms_variables():
    assert {path.parts[0] for path, code in CODE.items() if re.search(r"\b(SLURMD?|SBATCH)_", code)} == {"clusters"}


def test_the_architecture_page_names_every_package_and_only_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) == {path.parts[0] for path in CODE if path.parent.name}
    assert [name for name in re.findall(r"`([\w/]+\.py)`", page) if not (SOURCE / name).exists()] == []
