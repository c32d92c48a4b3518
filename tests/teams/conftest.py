import pytest

from reach_workers.testing.model import ScriptedModel
from tests.support.upstream import Upstream
from tests.teams.company import Company


@pytest.fixture(scope="module")
def api():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def company(tmp_path_factory, api):
    with ScriptedModel() as model, Company(tmp_path_factory.mktemp("company"), api, model) as company:
        company.start()
        yield company


@pytest.fixture
def helper(company):
    return company.gateway.client("helper")


@pytest.fixture
def clerk(company):
    return company.gateway.client("clerk")
