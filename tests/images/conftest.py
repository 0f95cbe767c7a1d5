import zipfile

import pytest
from containers import base_image, base_sif, podman, registry  # noqa: F401

from paceline.spec.stack import Stack
from paceline.stacks.images.prepare import prepare_image


@pytest.fixture
def prepare(tmp_path):
    def prepared(image, **keys):
        stack = Stack(image=str(image), **{key: keys.pop(key) for key in keys.keys() & Stack.model_fields})
        defaults = {"runtime": "podman", "requires": (), "dry_run": False, "say": print}
        return prepare_image(stack, folder=tmp_path, **defaults | keys)

    return prepared


@pytest.fixture
def wheel(tmp_path):
    """Makes a wheel of one module, and returns its path."""

    def make(name, version, code="", *, needs=()):
        path = tmp_path / "wheels" / f"{name}-{version}-py3-none-any.whl"
        path.parent.mkdir(exist_ok=True)
        info = f"{name}-{version}.dist-info"
        requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
        files = {
            f"{name}.py": f"version = '{version}'\n{code}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
        with zipfile.ZipFile(path, "w") as archive:
            for file, text in files.items():
                archive.writestr(file, text)
        return path

    return make
