"""Choosing embeddings, keeping vectors, and going on without them."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

from reach_workers.search import ranker
from reach_workers.search.embeddings import DEFAULT_MODEL, load_embedder
from reach_workers.settings import Settings
from tests.search.sets import tool
from tests.support.fleet import eventually

TOOLS = [tool("orders.track", "Find a parcel."), tool("weather.get", "Tell of rain.")]
TOPICS = [("parcel", "package"), ("rain", "umbrella", "雨伞")]


class Embeddings(BaseHTTPRequestHandler):
    """A model that knows two topics."""

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        self.server.texts += texts
        self.server.asked = (self.path, self.headers["Authorization"])
        self.server.open.wait(30)
        vectors = [[0.1] + [sum(word in text for word in topic) for topic in TOPICS] for text in texts]
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data[::-1]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as server:
        server.texts, server.status, server.open = [], 200, threading.Event()
        server.open.set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1#topics"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def complaints(caplog):
    return [record.message for record in caplog.records if record.name == "reach"]


def test_the_default_model_gives_unit_vectors_for_english(model):
    cat, kitten, tax = model.embed(["a cat", "my kitten", "income tax"])
    assert np.linalg.norm(cat) == pytest.approx(1, abs=1e-5)
    assert cat @ kitten > cat @ tax + 0.2
    assert np.array_equal(cat, model.embed(["a cat"])[0])
    assert [model.suits(text) for text in ("a café", "查询订单 SO-1", "123")] == [True, False, False]


def test_a_model_can_come_from_a_folder(model, tmp_path):
    (tmp_path / "mine").symlink_to(Path(try_to_load_from_cache(DEFAULT_MODEL, "tokenizer.json")).parent)
    mine = load_embedder(Settings(tmp_path, {"REACH_EMBEDDINGS": "mine"}))
    assert np.array_equal(mine.embed(["a cat"]), model.embed(["a cat"]))


def test_an_endpoint_ranks_any_language(searcher, server):
    search = searcher(TOOLS, server.url, REACH_EMBEDDINGS_KEY="k3y")
    assert [search(query)[0].name for query in ("my package", "要带雨伞吗")] == [
        "orders.track",
        "weather.get",
    ]
    assert server.asked == ("/v1/embeddings", "Bearer k3y")


def test_a_new_catalog_version_embeds_only_what_changed(searcher, server):
    searcher(TOOLS, server.url)("package")
    server.texts.clear()
    searcher([TOOLS[0], tool("weather.get", "Tell of rain and wind.")], server.url)("package")
    assert server.texts == ["Tell of rain and wind.", "package"]


def search_in_new_process(embeddings, before=""):
    program = f"""if True:
        import asyncio, pathlib, sys
        {before}
        from reach_workers.search.ranker import BackgroundIndexer
        from reach_workers.settings import Settings
        from tests.search.sets import tool
        settings = Settings(pathlib.Path(), {{"REACH_EMBEDDINGS": {embeddings!r}}})
        router = asyncio.run(BackgroundIndexer([tool("orders.track", "Find a parcel.")], settings).ranker())
        assert router.search("parcel", 1)
    """
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", program], cwd=root, check=True, capture_output=True).stderr


def test_vectors_outlive_the_process(searcher, server):
    searcher(TOOLS, server.url)("package")
    server.texts.clear()
    search_in_new_process(server.url)
    assert server.texts == ["parcel"]


def test_the_base_install_searches_quietly_unless_embeddings_were_asked_for():
    without_extra = "sys.modules.update(numpy=None, onnxruntime=None)"
    assert search_in_new_process("", without_extra) == b""
    assert b"pip install 'huggingface-hub>=" in search_in_new_process("./model", without_extra)


def test_a_cache_that_cannot_be_written_does_not_stop_a_search(searcher, server, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert searcher(TOOLS, server.url)("umbrella")[0].name == "weather.get"


@pytest.mark.parametrize(
    ("choice", "cause"), [("./missing", "no tokenizer.json"), ("http://127.0.0.1:1/v1", "v1#MODEL")]
)
def test_a_model_that_cannot_be_loaded_is_reported_once(searcher, caplog, choice, cause):
    for _version in range(2):
        assert searcher(TOOLS, choice)("rain") == searcher(TOOLS)("rain") != []
    [complaint] = complaints(caplog)
    assert cause in complaint


def test_an_endpoint_that_fails_is_reported_once_and_left_to_rest(searcher, server, caplog):
    search = searcher(TOOLS, server.url.replace("//", "//me:hunter2@"))
    assert search("umbrella")
    server.status, server.texts = 500, []
    assert search("rain") == search("rain") == searcher(TOOLS)("rain") != []
    assert server.texts == ["rain"]
    [complaint] = complaints(caplog)
    assert "HTTP 500" in complaint
    assert "hunter2" not in complaint


def test_words_rank_alone_until_slow_vectors_are_ready(searcher, server, monkeypatch):
    monkeypatch.setattr(ranker, "VECTOR_WAIT_SECONDS", 0.1)
    server.open.clear()
    search = searcher(TOOLS, server.url)
    assert (search("umbrella"), search("rain")[0].name) == ([], "weather.get")
    server.open.set()
    assert eventually(lambda: search("umbrella"))[0].name == "weather.get"
