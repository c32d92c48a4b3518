"""The same behaviour on SQLite, on PostgreSQL with pgvector, and on PostgreSQL without it."""

import json
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import true

from reach_workers.memory.long_term import Memory, normalize_note
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.database import StoreDatabase
from tests.support.postgres import Postgres

NOTES = ["Dana never eats meat or fish.", "The parcel goes to 12 Elm Street.", "客户喜欢用顺丰快递发货"]


@pytest.fixture(scope="module", params=["sqlite", "pgvector", "postgres"])
def server(request):
    if request.param == "sqlite":
        yield request.param, None
    else:
        with Postgres(pgvector=request.param == "pgvector") as postgres:
            yield request.param, postgres


@pytest.fixture
def url(server, tmp_path):
    return server[1].new_database() if server[1] else f"sqlite:///{tmp_path}/reach.db"


@pytest.fixture
def open_memory(url, tmp_path):
    def opened(embeddings=""):
        settings = Settings(tmp_path, {"REACH_DATABASE_URL": url, "REACH_EMBEDDINGS": embeddings})
        return stack.enter_context(closing(Memory(settings)))

    with ExitStack() as stack:
        yield opened


@pytest.fixture
def nonsense_model():
    """An endpoint whose vectors have the default model's size, and nothing else in common with them."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
            self.send_response(200)
            self.end_headers()
            vectors = [[float(at == len(text)) for at in range(384)] for text in texts]
            self.wfile.write(json.dumps({"data": [{"embedding": each} for each in vectors]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1#nonsense"
        server.shutdown()


def filled(memory):
    for note in NOTES:
        memory.remember("a", note)
    memory.remember("b", "Lee is a vegetarian.")
    return memory


def texts(memory, query, least=0.3):
    return [each.entry.text for each in memory.search(["a"], query, 5, least)]


def test_a_search_goes_by_meaning_within_the_given_spaces(open_memory, server, url):
    memory = filled(open_memory())
    assert texts(memory, "Is she a vegetarian?") == NOTES[:1]
    assert texts(memory, "用哪家快递发货") == NOTES[2:]
    assert texts(memory, "How do I rotate the TLS certificates?") == []
    assert memory.neighbours.uses_pgvector == (server[0] == "pgvector")
    with AuditStore(url, "key") as audit:
        audit.check()


@pytest.mark.parametrize("embeddings", ["off", "./no-such-model"])
def test_without_a_working_model_it_goes_by_words(open_memory, embeddings):
    memory = filled(open_memory(embeddings))
    assert texts(memory, "Where do parcels go?") == NOTES[1:2]
    assert texts(memory, "Is she a vegetarian?") == []
    assert texts(open_memory(), "Is she a vegetarian?") == NOTES[:1]


def test_vectors_of_another_model_are_never_compared(open_memory, nonsense_model):
    earlier = open_memory(nonsense_model)
    earlier.add_document(
        "a", "a.txt", [f"Shelf {number} holds bolts." for number in range(40)], lambda _: None
    )
    earlier.add_document("a", "b.txt", NOTES, lambda _: None)
    memory = open_memory()
    assert texts(memory, "Is she a vegetarian?", 0.2) == []  # one search does not get to them all
    assert {each.entry.model for each in memory.search(["a"], "vegetarian", 50, 0)} == {
        memory.entries.read(true())[0].model
    }
    while memory.reindex():
        pass
    assert texts(memory, "Is she a vegetarian?") == NOTES[:1]


def test_a_repeat_merges_and_a_differing_fact_does_not(open_memory):
    memory = open_memory()
    said = [
        "The refund limit is 50 euros.",
        "the refund  limit is 50 euros",
        "The refund limit is 500 euros.\0",
    ]
    (first, _), again, (_, merged) = (memory.remember("a", each) for each in said)
    assert (again, merged) == ((first, True), False)
    assert len(texts(memory, "refund limit")) == 2


def test_an_entry_unused_for_180_days_is_archived_until_it_is_restored(open_memory, url):
    memory = filled(open_memory())
    with closing(StoreDatabase(url)) as database:

        def age(days):
            with database.write() as connection:
                connection.exec_driver_sql(f"UPDATE memories SET used_at = used_at - {days * 86_400_000}")

        age(179)
        assert memory.entries.archive_unused() == 0
        assert texts(memory, "parcel street") == NOTES[1:2]
        age(2)
    assert memory.entries.archive_unused() == 3
    assert (texts(memory, "parcel street"), texts(memory, "meat")) == (NOTES[1:2], [])
    assert memory.entries.restore(true()) == 3
    assert texts(open_memory("off"), "meat") == NOTES[:1]
    assert memory.entries.archive_unused() == 0


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Dana doesn’t want a call.", "Remember that dana does not want a call!", True),
        ("客户喜欢顺丰。", "客户喜欢顺丰", True),
        ("Dana wants a call", "Dana doesn't want a call", False),
        ("Send it to the warehouse", "send it to warehouse", True),
        ("Bill is late", "The bill is late", False),
        ("Pay Bill today", "Pay the bill today", False),
        ("Dana owes Lee", "Lee owes Dana", False),
        ("The balance is 5", "The balance is -5", False),
        ("It costs 1.50", "It costs 1,50", False),
        ("It costs $5", "It costs €5", False),
        ("The cap is 5 MB", "The cap is 5 Mb", False),
        ("The code is aB3", "The code is Ab3", False),
        ("Use plan A today", "Use plan today", False),
        ("Use row a today", "Use row today", False),
        ("Few users pay", "A few users pay", False),
        ("He has a little time", "He has little time", False),
        ("The area is 10²", "The area is 102", False),
        ("No, refunds are allowed", "No refunds are allowed", False),
    ],
)
def test_only_wording_that_carries_no_fact_is_set_aside(one, other, same):
    assert (normalize_note(one) == normalize_note(other)) == same
