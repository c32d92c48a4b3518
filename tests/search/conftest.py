import asyncio

import pytest

from reach_workers.admission import Admission
from reach_workers.catalog.definitions import AgentPolicy, Catalog, Source
from reach_workers.client.tools import search_tools
from reach_workers.search.embeddings import load_embedder
from reach_workers.settings import Settings


@pytest.fixture(autouse=True)
def own_vector_cache(tmp_path, monkeypatch, model):
    """After `model`, whose download belongs in the real cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return load_embedder(Settings(tmp_path_factory.mktemp("model"), {}))


@pytest.fixture
def searcher(tmp_path):
    """Makes a search of one catalog version. `bot` may use everything, `clerk` only `orders.*`."""

    def make(tools, embeddings="off", **env):
        agents = {"bot": AgentPolicy(scopes=("*",)), "clerk": AgentPolicy(scopes=("orders.*",))}
        admission = Admission(Catalog([Source(tools=tuple(tools), agents=agents)]))
        settings = Settings(tmp_path, {"REACH_EMBEDDINGS": embeddings} | env)

        def search(query, agent="bot", **options):
            return asyncio.run(search_tools(admission, agent, query=query, settings=settings, **options))

        return search

    return make
