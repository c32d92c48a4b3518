import pytest

from reach_workers.registry.loading import read_registry
from reach_workers.sandbox import protocol
from tests.sandbox.upstream import reply
from tests.support import manual
from tests.support.kernel import needs_landlock


def example(page, language):
    return manual.examples(page, language)[0]


@pytest.fixture
def call(root, start, upstream):
    """Calls a tool of the registry that the pages' examples make together."""
    folder = root / "registry"
    folder.mkdir()
    (folder / "shop.yaml").write_text(example("how-to/http-tools.md", "yaml"))
    (folder / "orders.py").write_text(example("how-to/python-tools.md", "python"))
    crm = manual.examples("how-to/python-tools.md", "python")[1].replace(
        "https://crm.example.com", upstream.url
    )
    (folder / "crm.py").write_text(crm.replace("crm.example.com", upstream.address))
    (folder / "holidays.py").write_text(example("explanation/sandboxes.md", "python"))
    parts = read_registry(folder, {"SHOP_URL": upstream.url}).parts.values()
    bindings = [each for part in parts for each in part.resolve(part.probe and start(part.probe).describe())]

    def call(name, **arguments):
        [binding] = [each for each in bindings if each.operation.tool.name == name]
        box = start(binding.sandbox, secrets={"SHOP_TOKEN": "shop-token", "CRM_TOKEN": "crm-token"})
        box.send(protocol.define(binding.operation), box.job(arguments, tool=name))
        return box.outcome()

    return call


def test_the_http_example_sends_what_the_page_says(call, upstream):
    assert call("orders.events", order_id="SO 7/1", kind=["sent", "lost"]).error is None
    [seen] = upstream.seen
    assert f"{seen.method} {seen.target}\n" == example("how-to/http-tools.md", "http")


def test_the_refund_example_refunds_no_more_than_the_total(call, upstream):
    upstream.answer = lambda seen: reply({"total": "20.00"})
    assert call("orders.refund", order_id=7, amount=21).error.message == "The order's total is only 20.00."
    assert call("orders.refund", order_id=7, amount=19.99).error is None
    [refund] = [seen for seen in upstream.seen if seen.method == "POST"]
    assert (refund.body, refund.headers["Idempotency-Key"]) == (b'{"order":7,"amount":"19.99"}', "call-1")


def test_the_example_with_a_secret_sends_it(call, upstream):
    assert call("crm.find", email="a@b.example").error is None
    assert upstream.seen[0].headers["X-Key"] == "crm-token"


@needs_landlock()
def test_the_blocked_example_gives_the_message_on_the_page(root, call):
    (root / "data").mkdir()
    (root / "data" / "holidays.txt").write_text("01-01")
    shown = example("explanation/sandboxes.md", "text").strip().replace("/srv/shop", str(root))
    assert shown in call("holidays").error.message
