"""Small real wheels, and an environment to install them in."""

import subprocess
import sys
import zipfile

from uv import find_uv_bin


class User:
    """An index of wheels, and a virtual environment that is first on PATH."""

    def __init__(self, folder):
        self.folder, self.index, self.venv = folder, folder / "index", folder / "my env"
        self.index.mkdir()
        self.uv("venv", "--python", sys.executable, self.venv)
        self.site = next(self.venv.glob("lib/*/site-packages"))

    def uv(self, *arguments):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True, cwd=self.folder)

    def install(self, *requirements):
        self.uv("pip", "install", "--compile-bytecode", "--python", self.venv / "bin/python", *requirements)

    def publish(self, name, version, *metadata, files=(), script=None, tag="py3-none-any"):
        info = f"{name}-{version}.dist-info"
        code = f"VALUE = {version!r}\ndef main():\n    import toy\n    print(toy.VALUE)"
        contents = dict.fromkeys(files or [f"{name}/__init__.py"], code)
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        contents[f"{info}/METADATA"] = "\n".join(fields) + "\n"
        contents[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
        if script:
            contents[f"{info}/entry_points.txt"] = f"[console_scripts]\n{script} = {name}:main\n"
        contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
        with zipfile.ZipFile(self.index / f"{name}-{version}-{tag}.whl", "w") as archive:
            for path, text in contents.items():
                archive.writestr(path, text)

    def publish_jax(self, version, *, plugin=True):
        self.publish("jax", version, f"Requires-Dist: jaxlib<={version}")
        self.publish("jaxlib", version)
        if plugin:
            self.publish("jax_cuda12_pjrt", version, files=["jax_plugins/xla_cuda12/__init__.py"])

    def state(self):
        files = (path for path in self.venv.rglob("*") if path.is_file() and not path.is_symlink())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
