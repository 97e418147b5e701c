"""A package index of tiny wheels, served over HTTP, and Pythons that have only what a test puts in them."""

import base64
import hashlib
import io
import subprocess
import sys
import tarfile
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from uv import find_uv_bin

# A build backend that needs nothing from an index. It copies the wheel that the source holds.
BACKEND = """
import glob, os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
"""


def wheel(name, version, requires=(), tag="py3-none-any", code="", script=None):
    stem, module = f"{name.replace('-', '_')}-{version}", name.replace("-", "_")
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{module}/__init__.py": f"VERSION = {version!r}\n{code}",
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{stem}.dist-info/entry_points.txt": f"[console_scripts]\n{name} = {module}:{script}\n" if script else "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{stem}.dist-info/RECORD"])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{stem}-{tag}.whl", packed.getvalue()


class Index:
    def __init__(self, folder):
        self.folder, self.requests = folder, []
        self.login = None  # USER:PASSWORD, once it asks for one.
        folder.mkdir()
        index = self

        class Handler(SimpleHTTPRequestHandler):
            def send_head(self):
                given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
                if index.login in (None, given):
                    return super().send_head()
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="index"')
                return self.end_headers()

            def log_message(self, *_):
                index.requests.append(self.path)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def add(self, name, version, *requires, **options):
        return self._publish(name, *wheel(name, version, requires, **options))

    def add_source(self, name, version, has_c=False, **options):
        built_name, built = wheel(name, version, **options)
        files = {
            built_name: built,
            "backend.py": BACKEND.encode(),
            "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n".encode(),
            **({"fast.c": b""} if has_c else {}),
        }
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for path, content in files.items():
                entry = tarfile.TarInfo(f"{name}-{version}/{path}")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        self._publish(name, f"{name}-{version}.tar.gz", packed.getvalue())

    def _publish(self, name, file_name, content):
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / file_name).write_bytes(content)
        with (self.folder / name / "index.html").open("a") as page:
            page.write(f'<a href="{file_name}#sha256={hashlib.sha256(content).hexdigest()}">{file_name}</a>\n')
        return self.folder / name / file_name

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class BarePython:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.path = folder, str(folder / "bin/python")
        self.site = folder / "lib/python{}.{}/site-packages".format(*sys.version_info)

    def install(self, name, version, *requires, **options):
        file_name, content = wheel(name, version, requires, **options)
        (self.folder / file_name).write_bytes(content)
        quiet = ["--quiet", "--no-deps", "--no-index", "--no-cache", "--no-config"]
        subprocess.run([find_uv_bin(), "pip", "install", *quiet, "-p", self.path, self.folder / file_name], check=True)
