"""A loopback web server with fixed pages, and small packages for it to offer as an index."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from reach_workers.env_file import read_env_file


class Site(ThreadingHTTPServer):
    """`pages` maps a path to its content type and body. With `login`, it wants that Authorization header."""

    def __init__(self, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.login, self.pages, self.seen = login, {}, []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_json(self, path, value):
        self.pages[path] = "application/json", json.dumps(value).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, login = self.server, self.headers.get("Authorization")
        site.seen.append((self.path, login))
        page = site.pages.get(self.path.partition("?")[0])
        kind, body = page or ("text/plain", b"")
        self.send_response(401 if site.login not in (None, login) else 200 if page else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def publish_to_npm(registry, name, version, install_script=None):
    manifest = {"name": name, "version": version, "bin": {f"run-{name}": "main.js"}}
    files = {"main.js": f"#!/usr/bin/env node\nconsole.log('{version}')"}
    if install_script:
        manifest |= {"scripts": {"postinstall": "node setup.js"}, "hasInstallScript": True}
        files["setup.js"] = install_script
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for file, text in (files | {"package.json": json.dumps(manifest)}).items():
            (entry := tarfile.TarInfo(f"package/{file}")).size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    registry.pages[path := f"/{name}/-/{name}-{version}.tgz"] = "application/gzip", archive.getvalue()
    digest = base64.b64encode(hashlib.sha512(archive.getvalue()).digest()).decode()
    manifest["dist"] = {"tarball": registry.url + path, "integrity": f"sha512-{digest}"}
    earlier = json.loads(registry.pages.get(f"/{name}", ("", "{}"))[1]).get("versions", {})
    versions = earlier | {version: manifest}
    registry.add_json(f"/{name}", {"name": name, "dist-tags": {"latest": version}, "versions": versions})
    registry.add_json(f"/{name}/latest", manifest)


def publish_wheel(index, downloads, name, version, says=None, code=""):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"{code}\ndef main(): print({says or version!r})",
        f"{name}.pth": "import sys; open(sys.prefix + '/ran', 'w').close()",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    downloads.pages[f"/{name}-{version}-py3-none-any.whl"] = "application/zip", archive.getvalue()
    links = (
        f'<a href="{downloads.url}{path}#sha256={hashlib.sha256(body).hexdigest()}">{path[1:]}</a>'
        for path, (_, body) in downloads.pages.items()
        if path.startswith(f"/{name}-")
    )
    index.pages[f"/simple/{name}/"] = "text/html", "".join(links).encode()


def upstream(project, name):
    return yaml.safe_load((project / "registry" / f"{name}.yaml").read_text())["upstreams"][name]


def dotenv(project):
    return read_env_file(project / ".env", {})


def registry_text(project):
    return "".join(path.read_text() for path in (project / "registry").rglob("*") if path.is_file())
