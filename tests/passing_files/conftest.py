"""One fleet for all of these tests: two workers that run different tools, a gateway, and a small API."""

import gzip
import io
import json
import threading
from types import SimpleNamespace

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from reach_workers.testing.model import ScriptedModel
from tests.openapi.support import TEXT, body, document, operation, parameter, record
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.manual import examples

PAGE = "how-to/pass-files.md"
TOKEN = "tok-5e1d7c90/a4b3f268"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
BINARY = {"type": "string", "format": "binary"}

TOOLS = '''
import dataclasses, hashlib, os, pathlib, tempfile
import pydantic
from reach_workers import Context, File, tool

class Letter(pydantic.BaseModel):
    enclosures: list[File]

@dataclasses.dataclass
class Box:
    item: File

def facts(file):
    return [file.name, file.type, file.size, hashlib.sha256(file.read_bytes()).hexdigest()]

@tool(name="make.many", level="L1")
def many():
    """Files from every kind of source, in every kind of place."""
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "path.txt")).write_text("path")
        with path.open("rb") as opened:
            files = [File(path), File(opened, "open.txt"), File(iter([b"chu", "nks"]), "chunks.txt")]
    letter = Letter(enclosures=[File(b"model", "model.txt")])
    return {"list": files, "letter": letter, "box": Box(File(b"", "empty.txt")), "gap": float("nan")}

@tool(name="make.leak", level="L1", secrets=["API_TOKEN"])
def leak(ctx: Context, at: int = -1, spelling: str = "utf-8"):
    """Puts its secret into a file's name, and perhaps into its content."""
    import base64
    secret = ctx.secrets["API_TOKEN"].encode()
    spelt = base64.b64encode(secret) if spelling == "base64" else secret.decode().encode(spelling)
    return File(b"." * at + spelt if at >= 0 else b"", f"{secret.decode()}.txt")

@tool(name="make.huge", level="L1")
def huge():
    """One byte too many."""
    with tempfile.NamedTemporaryFile() as sparse:
        sparse.truncate(2**30 + 1)
        return File(sparse.name)

@tool(name="make.copy", level="L1")
def copy(path: str):
    """Whatever is at a path."""
    return File(path)

@tool(name="take.one", level="L1")
async def one(file: File):
    """Describes a file."""
    return facts(file)

@tool(name="take.letter", level="L1")
def letter(letter: Letter, extra: File | None = None, note: str = ""):
    """Returns what it was given, and what its temporary folder holds."""
    held = sorted(each.name for each in pathlib.Path(tempfile.gettempdir()).rglob("*.txt"))
    return {"files": letter.enclosures, "extra": extra, "held": held}

@tool(name="take.guess", level="L1")
def guess(backwards: str, ctx: Context):
    """Asks for a file that is not among its arguments."""
    return facts(ctx.file(backwards[::-1]))

@tool(name="take.nested", level="L1", calls=["take.one"])
async def nested(ctx: Context):
    """Passes a new file to another tool."""
    return (await ctx.call("take.one", {"file": File(b"new", "new.txt")})).data

@tool(name="take.publish", level="L2")
def publish(file: File, audience: str = "everyone"):
    """Publish a document on the company's site."""
    return file.read_text()
'''

API = document(
    {
        "/form": {
            "post": operation(
                "form", requestBody=body(record("file", file=BINARY, note=TEXT), "multipart/form-data")
            )
        },
        "/raw": {"put": operation("raw", requestBody=body(BINARY, "application/octet-stream"))},
        "/get/{what}": {"get": operation("get", parameter("what", "path", required=True))},
        "/get/{what}/": {"get": operation("export", parameter("what", "path", required=True))},
    }
)


def answers():
    large = PNG * 50_000
    packed = gzip.compress(large[:1000], 1) + gzip.compress(large[1000:], 1)
    named = "attachment; filename=\"plain.csv\"; filename*=UTF-8''..%2F%E8%AE%A2%E5%8D%95.csv"
    return {
        "logo": lambda: Response(PNG, content_type="image/png"),
        "moved": lambda: Response(status=302, headers={"Location": "/get/logo"}),
        "large.zip": lambda: Response(iter([large]), content_type="application/zip"),
        "packed": lambda: Response(
            packed, content_type="application/zip", headers={"Content-Encoding": "gzip"}
        ),
        "cut": lambda: Response(
            packed[:-9], content_type="application/zip", headers={"Content-Encoding": "gzip"}
        ),
        "table": lambda: Response(
            b"a,b\r\n\xa3,2\r\n", content_type="text/csv", headers={"Content-Disposition": named}
        ),
        "echo": lambda: Response(b"\0" + TOKEN.encode(), content_type="application/zip"),
    }


@pytest.fixture(scope="package")
def api():
    api = SimpleNamespace(received=[])
    responses = answers()

    @Request.application
    def app(request):
        if request.method == "GET":
            return responses[request.path.split("/")[2]]()
        file = request.files.get("file") or SimpleNamespace(
            filename=None, content_type=request.content_type, stream=io.BytesIO(request.get_data())
        )
        api.received.append((file.filename, file.content_type, file.stream.read(), request.form.to_dict()))
        return Response("{}", content_type="application/json")

    server = make_server("127.0.0.1", 0, app, threaded=True)
    api.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield api
    server.shutdown()


@pytest.fixture(scope="package")
def fleet(tmp_path_factory, api):
    root = tmp_path_factory.mktemp("fleet")
    (root / "notes").mkdir()
    agent = {"scopes": ["*"], "acts_for": ["dana", "lee"], "auto_approve": ["api.*", "notes.*"]}
    with ScriptedModel() as model:
        registry = {
            "upstreams": {
                "notes": {"files": "notes"},
                "api": {
                    "openapi": "specs/api.json",
                    "base_url": api.url,
                    "auth": {"type": "bearer", "credential_env": "API_TOKEN"},
                    "overrides": {"export": {"as_file": True}},
                },
            },
            "tools": [
                {
                    "name": "table",
                    "description": "A table.",
                    "endpoint": f"{api.url}/get/table",
                    "as_file": True,
                }
            ],
            "agents": {
                "bot": agent,
                "other": agent,
                "clerk": agent
                | {"description": "Files things.", "model": "openai:scripted", "base_url": model.url},
            },
            "people": {"dana": {"scopes": ["*"]}, "lee": {"scopes": ["*"]}},
        }
        reports, _, counting = examples(PAGE, "python")
        files = {"registry.yaml": json.dumps(registry), "specs/api.json": json.dumps(API), "tools.py": TOOLS}
        with Fleet(
            root, files | {"reports.py": reports, "counting.py": counting}, {"API_TOKEN": TOKEN}
        ) as fleet:
            fleet.worker("--tools", "make.*")
            fleet.worker("--exclude", "make.*")
            fleet.gateway, fleet.model = Gateway(fleet), model
            yield fleet


@pytest.fixture(scope="package")
def bot(fleet):
    return fleet.gateway.client()
