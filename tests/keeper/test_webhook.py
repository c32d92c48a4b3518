import base64
import hashlib
import hmac
import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reach_workers.calls import Result
from reach_workers.keeper.webhook import RETRY_SECONDS
from reach_workers.store import Filters
from tests.keeper.support import event
from tests.store.support import sql
from tests.support.fleet import eventually

KEY = b"thirty-two bytes that sign hooks"
PAGE = "http://127.0.0.1:8000/approvals/refund"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.put((self.headers, self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(self.server.answers.get(timeout=30))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    """Each request waits until the test puts a status into `answers`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.answers = queue.Queue(), queue.Queue()
        server.settings = {
            "APPROVAL_WEBHOOK": f"http://127.0.0.1:{server.server_port}/hook/private-path",
            "WEBHOOK_SECRET": "whsec_" + base64.b64encode(KEY).decode(),
        }
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def request_approval(site):
    call = {"arguments": {"note": "退款", "iban": "DE02120300"}, "sensitive": ("iban",), "approval": "user"}
    waiting = Result(call_id="refund", status="need_approval", approval_url=PAGE)
    site.publish(event("refund", "approval_requested", call=call, result=waiting))


def outbox(site):
    return sql(site.database_url, "SELECT attempts, due_at FROM webhook_outbox")


def test_a_signed_notice_outlasts_a_slow_receiver_and_a_killed_keeper(each_site, receiver):
    keeper = each_site.keeper(**receiver.settings)
    request_approval(each_site)
    first, _ = receiver.received.get(timeout=30)
    each_site.publish(event("meanwhile"))
    assert each_site.stored_ids() == ["refund", "meanwhile"]

    receiver.answers.put(503)
    eventually(lambda: keeper.log("webhook_failed"))
    keeper.kill()
    assert "private-path" not in keeper.log_file.read_text()
    each_site.keeper(**receiver.settings)
    headers, body = receiver.received.get(timeout=30)
    receiver.answers.put(204)
    eventually(lambda: not outbox(each_site))

    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    signature = base64.b64encode(hmac.new(KEY, signed, hashlib.sha256).digest()).decode()
    assert headers["webhook-signature"] == f"v1,{signature}"
    assert headers["webhook-id"] == first["webhook-id"]
    assert abs(int(headers["webhook-timestamp"]) - time.time()) < 60
    notice = json.loads(body)
    assert (notice["type"], notice["data"]["approval_url"]) == ("approval_requested", PAGE)
    assert notice["data"]["arguments"] == {"note": "退款", "iban": "[masked]"}


def test_retries_end_with_an_audit_row(site, receiver):
    site.keeper(**receiver.settings)
    request_approval(site)
    receiver.received.get(timeout=30)
    sql(site.database_url, f"UPDATE webhook_outbox SET attempts = {len(RETRY_SECONDS)}")
    receiver.answers.put(500)
    receiver.answers.put(500)
    eventually(lambda: not outbox(site))
    [failure] = site.store.search(Filters(event="webhook_failed", call_id="refund"))
    assert failure["detail"] == {"reason": "HTTP 500", "attempts": len(RETRY_SECONDS) + 1}


def test_a_receiver_within_a_range_of_no_proxy_is_reached_directly(site, receiver, monkeypatch):
    monkeypatch.setitem(site.env, "http_proxy", f"http://127.0.0.1:{receiver.server_port}")
    monkeypatch.setitem(site.env, "no_proxy", "127.0.0.0/24")
    with ThreadingHTTPServer(("127.0.0.2", 0), Receiver) as direct:
        direct.received, direct.answers, direct.timeout = queue.Queue(), receiver.answers, 30
        direct.answers.put(204)
        site.keeper(**receiver.settings | {"APPROVAL_WEBHOOK": f"http://127.0.0.2:{direct.server_port}/"})
        request_approval(site)
        direct.handle_request()
        assert direct.received.get(timeout=5) and receiver.received.empty()
