"""An arm imports its own source, or the gate is invalid. The working tree is always twice as slow as the ref."""

import json
import shutil
import subprocess
import sysconfig

import pytest
import uv

full = pytest.mark.full
PYPROJECT = '[tool.pytest.ini_options]\nfilterwarnings = ["error"]'


def assert_caught(result):
    assert (result.verdict, result.ratio) == ("regression", pytest.approx(0.5)), result


def assert_invalid(result, *words):
    assert result.verdict == "invalid", result
    assert all(word in result.reasons[0] for word in words), result.reasons


def test_an_editable_install_leads_each_arm_to_its_own_copy_and_a_plain_one_is_invalid(package):
    (package.site / "model.pth").write_text(f"{package.path}/src")
    assert_caught(package.gate(baseline=package.python))
    (package.site / "model.pth").unlink()
    shutil.copytree(package.path / "src/model", package.site / "model")
    assert_invalid(package.gate(baseline=package.python), "site-packages/model/__init__.py", "pip install -e")


@full
@pytest.mark.parametrize("mode", ["lenient", "strict"])
def test_setuptools_editable_installs_and_the_environments_own_programs(package, mode):
    project = """
[project]
name = "model"
version = "1"
scripts = {train = "model.cli:main"}
[tool.setuptools]
packages = ["model"]
package-dir = {model = "src/model"}
"""
    (package.path / "src/model/speed.py").write_text("SECONDS = 1.0")
    package.commit({"pyproject.toml": project, "src/model/cli.py": "def main(): exec(open('train.py').read(), {})"})
    package.write({"src/model/speed.py": "SECONDS = 2.0"})
    install = ["pip", "install", f"--python={package.python['python']}", f"-Ceditable_mode={mode}", "-e", package.path]
    subprocess.run([uv.find_uv_bin(), *install], check=True, capture_output=True)
    assert bool(list(package.site.glob("__editable__*finder.py"))) == (mode == "lenient")
    result = package.gate(".venv/bin/train")
    assert_caught(result)
    assert any(note.endswith("it loaded src/model/speed.py.") for note in result.notes), result.notes
    assert_caught(package.gate([uv.find_uv_bin(), "run", "--offline", "train.py"]))
    printed = subprocess.check_output([package.python["python"], "-c", "import model; print(model.SECONDS)"])
    assert printed == b"2.0\n"


@full
def test_an_environment_behind_a_link_keeps_its_packages(package, tmp_path):
    (package.site / "model.pth").write_text(f"{package.path}/src")
    (package.site / "dependency.py").touch()
    (package.path / ".venv").rename(tmp_path / "environment")
    (package.path / ".venv").symlink_to(tmp_path / "environment")
    assert_caught(package.gate(["python", "-c", "import dependency, train"], baseline=package.python))
    assert_caught(package.gate(["sh", "-c", ".venv/bin/python -c 'import dependency, train'"]))


@full
def test_absolute_paths_into_the_tree_lead_to_the_copy_even_through_a_link(package, tmp_path, monkeypatch):
    (alias := tmp_path / "alias").symlink_to(package.path)
    assert_caught(package.gate(["python", f"{alias}/train.py"], baseline={"env": {"PYTHONPATH": f"{alias}/src"}}))
    monkeypatch.setenv("PYTHONPATH", f"{package.path}/src")
    result = package.gate(["sh", "-c", f"cd '{package.path}' && python train.py"])
    assert_caught(result)
    assert [each.name for each in result.differences] == ["ref"]


@full
def test_a_variable_that_names_a_changed_file_leads_to_the_arms_own(repo):
    repo.commit({"model.py": "import os; SECONDS = float(open(os.environ['CONFIG']).read())", "seconds.txt": "1"})
    repo.write({"seconds.txt": "2"})
    assert_caught(repo.gate(baseline={"env": {"CONFIG": f"{repo.path}/seconds.txt"}}))


@full
def test_a_script_outside_the_project_runs_with_its_neighbours(package, tmp_path):
    package.write({"../neighbour.py": ""} | package.script("import neighbour", "../bench.py"))
    for command in ("python ../bench.py", "sh -c 'python ../bench.py'", ["python", str(tmp_path / "bench.py")]):
        assert_caught(package.gate(command, baseline={"env": {"PYTHONPATH": "src"}}))


@full
def test_an_import_from_the_users_own_tree_is_invalid(package):
    package.write(package.script(f"sys.path.insert(0, '{package.path}/src')", "../bench.py"))
    assert_invalid(package.gate("python ../bench.py"), "from your own tree")
    package.write({"../run.sh": f"PYTHONPATH='{package.path}/src' exec python -c 'import time, train; time.sleep(2)'"})
    assert_invalid(package.gate("sh ../run.sh"), "is not proven")


@full
@pytest.mark.parametrize(
    "command",
    [
        "python -I train.py",
        "python -E train.py",
        "sh -c 'python -c pass; PYTHONPATH=. python train.py'",
        """python -c 'import subprocess; subprocess.run(["python", "-I", "train.py"])'""",
    ],
)
def test_an_editable_install_that_cannot_be_redirected_is_invalid(package, command):
    (package.site / "model.pth").write_text(f"{package.path}/src")
    assert_invalid(package.gate(command, baseline=package.python), "is not proven", "-I, -E")
    if command.endswith(" train.py"):
        assert not list(package.path.glob("src/**/__pycache__"))


@full
def test_without_the_hook_a_script_that_needs_no_install_is_still_judged(repo):
    repo.write({"model.py": "SECONDS = 2.0"})
    assert_caught(repo.gate("python -E train.py"))


@full
def test_a_build_that_both_arms_share_is_invalid_unless_the_command_makes_it(package):
    shutil.copytree(package.path / "src", package.path / "build")
    env = {"env": {"PYTHONPATH": "build"}}
    assert_invalid(package.gate(baseline=env), "build/model/__init__.py as you last built it")
    assert_caught(package.gate("sh -c 'cp -r src/model build && python train.py'", baseline=env))


@full
def test_an_extension_module_that_was_built_from_one_arms_code_is_invalid(repo):
    extension = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModuleDef_Init(&definition); }
"""
    repo.commit(repo.script("import fast") | {"fast.c": extension, ".gitignore": "*.so"})
    repo.write({"fast.c": f"{extension}// slower\n"})
    build = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "fast.c", "-o", "fast.so"]
    subprocess.run(build, cwd=repo.path, check=True)
    assert_invalid(repo.gate(), "fast.so as you last built it")


@full
def test_a_variable_that_names_the_root_leads_to_the_arms_own(repo, monkeypatch):
    model = "import os; SECONDS = float(open(os.environ['PROJECT'] + '/seconds.txt').read())"
    repo.commit({"model.py": model, "seconds.txt": "1"})
    repo.write({"seconds.txt": "2"})
    monkeypatch.setenv("PROJECT", str(repo.path))
    assert_caught(repo.gate())


@full
def test_a_changed_file_that_is_read_by_its_absolute_path_is_invalid(repo):
    model = f"import os; SECONDS = float(open(os.path.join('{repo.path}', 'seconds.txt')).read())"
    repo.commit({"model.py": model, "seconds.txt": "1", "notes.txt": ""})
    repo.write({"notes.txt": "more"})
    assert repo.gate().verdict == "pass"
    repo.write({"seconds.txt": "2"})
    assert_invalid(repo.gate(), "by its absolute path")


@full
@pytest.mark.parametrize("name", ["pytest.ini", "pyproject.toml"])
def test_a_ref_without_pytest_settings_does_not_find_the_working_trees_above_its_copy(repo, name):
    repo.commit({"tests/test_a.py": "import warnings\ndef test_a(): warnings.warn('x')\ndef test_b(): pass"})
    settings = {"pytest.ini": "[pytest]\nfilterwarnings=error", "pyproject.toml": PYPROJECT}
    repo.write({name: settings[name]})
    before = repo.state()
    result = repo.gate(workload={"framework": "pytest", "command": ["pytest", "tests"]})
    assert [test.name for test in result.tests.regressed] == ["tests/test_a.py::test_a"]
    assert repo.state() == before


@full
def test_pytest_settings_above_a_plain_folder_apply_and_are_not_written_beside(new_repo):
    plain = new_repo("plain", init=False)
    plain.write({"pyproject.toml": PYPROJECT, "conftest.py": "import pytest\n@pytest.fixture\ndef one(): return 1"})
    plain.write({"tests/test_a.py": "import warnings\ndef test_a(): warnings.warn('x')\ndef test_b(one): pass"})
    before = plain.state()
    result = plain.gate(folder="tests", baseline={"ref": None}, workload={"framework": "pytest", "command": ["pytest"]})
    assert (result.tests.passed, len(result.tests.failing)) == (1, 1)
    assert plain.state() == before


@full
def test_an_installed_copy_under_another_name_than_its_folder_is_invalid(package):
    package.git("mv", "src/model", "lib")
    package.commit()
    package.write({"lib/speed.py": "SECONDS = 3.0"})
    shutil.copytree(package.path / "lib", package.site / "model")
    (about := package.site / "model-1.dist-info").mkdir()
    (about / "RECORD").write_text("model/__init__.py,,\nmodel/speed.py,,\n")
    (about / "direct_url.json").write_text(json.dumps({"url": package.path.as_uri(), "dir_info": {}}))
    assert_invalid(package.gate(baseline=package.python), "another copy of code")
