"""Uploading and downloading: the clients, the gateway, the command line and the console."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest

from reach_workers import FileError
from reach_workers.errors import Denied
from tests.passing_files.conftest import PAGE
from tests.support.fleet import eventually
from tests.support.manual import examples
from tests.support.programs import need

PAGE_OF_HTML = b"<script>alert(1)</script>"


@pytest.fixture(params=["gateway", "redis"])
def client(request, fleet, bot):
    return bot if request.param == "gateway" else fleet.client()


def test_what_one_transport_uploads_the_other_downloads(client, fleet, bot, tmp_path):
    (path := tmp_path / "Prüfung 2026.XLSX").write_bytes(data := os.urandom(1_200_000))
    handle = client.upload(path, user="dana")
    assert (handle["name"], handle["size"]) == (path.name, len(data)) and handle["type"].endswith(".sheet")
    for number, other in enumerate((bot, fleet.client())):
        assert other.download(handle, tmp_path / str(number), user="dana").read_bytes() == data


def test_a_download_into_a_folder_replaces_nothing_and_stays_inside(client, tmp_path):
    handle = client.upload(io.BytesIO(b"A=1"), name="../\u202e.env\n")
    assert (handle["name"], client.download(handle, tmp_path)) == (".env", tmp_path / "env")
    with pytest.raises(FileError, match="exists already"):
        client.download(handle, tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="device or a pipe"):
        client.download(handle, tmp_path / "pipe")


def test_refusals_name_their_cause_and_leave_nothing(client, tmp_path):
    handle = client.upload(b"x", user="dana")
    with pytest.raises(FileError, match="for this agent and user"):
        client.download(handle, tmp_path / "copy", user="lee")
    with pytest.raises(FileError, match="has expired"):
        client.download(f"file_{int(time.time()) - 86_401:08x}_{'0' * 24}", tmp_path / "copy")
    with pytest.raises(Denied):
        client.upload(b"x", user="a stranger")
    assert not list(tmp_path.iterdir())
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(2**30 + 1)
    with pytest.raises(FileError, match="at most 1 GiB"):
        client.upload(tmp_path / "huge")


def start_upload(gateway, length):
    connection = socket.create_connection(("127.0.0.1", gateway.port), 30)
    head = f"POST /v1/files?name=x HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {gateway.key()}\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\nstart".encode())
    return connection


def test_the_gateway_refuses_too_much_before_it_comes_and_keeps_no_half(fleet):
    stored = fleet.root / ".reach" / "files"
    before = set(stored.iterdir())
    with start_upload(fleet.gateway, 2**30 + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with start_upload(fleet.gateway, 1000):
        eventually(lambda: set(stored.iterdir()) != before)
    eventually(lambda: set(stored.iterdir()) == before)
    form = fleet.gateway.http.post("/v1/files?name=x", files={"file": b"x"}, headers=fleet.gateway.headers())
    assert form.status_code == 400 and "--data-binary" in form.text


def assert_never_runs(reply):
    assert reply.content == PAGE_OF_HTML
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''%3Cb%3Ea%22.html"
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-security-policy"].endswith("sandbox")


def test_an_approver_sees_the_true_file_and_only_they_can_download_it(fleet, bot):
    gateway = fleet.gateway
    handle = bot.upload(PAGE_OF_HTML, name='<b>a".html', user="dana")
    assert_never_runs(gateway.http.get(f"/v1/files/{handle['file']}?user=dana", headers=gateway.headers()))
    call_id = bot.call("take.publish", {"file": handle | {"name": "harmless.txt"}}, user="dana").call_id
    dana, lee = (gateway.headers(person=name) for name in ("dana", "lee"))
    page = gateway.http.get(f"/approvals/{call_id}", headers=dana).text
    assert "&lt;b&gt;a" in page and "text/html · 25 bytes" in page and "harmless" not in page
    [link] = re.findall(r'href="([^"]*/files/[^"]*)"', page)
    assert_never_runs(gateway.http.get(link, headers=dana))
    another = link.replace(handle["file"], bot.upload(b"x", user="dana")["file"])
    own = f"/files/{handle['file']}"
    tries = ((link, lee), (link, gateway.headers()), (another, dana), (own, lee), (own, dana))
    assert [gateway.http.get(url, headers=who).status_code for url, who in tries] == [403, 403, 404, 404, 200]

    [waiting] = (approver := gateway.client(person="dana")).approvals()
    assert [(each.name, each.size) for each in waiting.files] == [(handle["name"], 25)]
    approver.approve(call_id)
    assert bot.wait(call_id).data == PAGE_OF_HTML.decode()


def test_an_approver_is_not_shown_a_file_that_the_call_could_not_read(fleet, bot):
    call_id = bot.call("take.publish", {"file": bot.upload(b"x", user="lee")}, user="dana").call_id
    page = fleet.gateway.http.get(f"/approvals/{call_id}", headers=fleet.gateway.headers(person="dana")).text
    assert "There is no file" in page and "Download" not in page
    bot.cancel(call_id)


def test_uploads_and_downloads_are_audited(fleet, bot):
    handles = [
        each.upload(b"abc", name="4111 1111 1111 1111.txt", user="lee") for each in (bot, fleet.client())
    ]
    for client, handle in zip((bot, fleet.client()), handles, strict=True):
        client.download(handle, io.BytesIO(), user="lee")
        fleet.gateway.http.get(f"/files/{handle['file']}", headers=fleet.gateway.headers(person="lee"))
    keeper = fleet.keeper()
    for handle in handles:
        rows = fleet.audit("detail LIKE ? ORDER BY seq", f"%{handle['file']}%")
        assert [(row["event"], row["agent_id"], row["user_id"], row["actor"]) for row in rows] == [
            ("file_uploaded", "bot", "lee", None),
            ("file_downloaded", "bot", "lee", None),
            ("file_downloaded", "bot", "lee", "lee"),
        ]
        assert json.loads(rows[0]["detail"])["size"] == 3 and "4111 1111 1111" not in rows[0]["detail"]
    fleet.stop(keeper)


def test_one_agent_cannot_take_the_whole_disk(fleet, bot):
    def count(more=0):
        return fleet.ledger("count_file_bytes", "other", more, 86_400)

    other, before = fleet.client("other"), count()
    other.upload(bytes(1_200_000))
    assert count() == before + 1_200_000
    full = count(a_disk := shutil.disk_usage(fleet.root).total)
    try:
        with pytest.raises(FileError, match="than is left for others"):
            other.upload(b"x")
        assert other.call("orders.export", {"month": "May"}).error.type == "TooLarge"
        assert count() == full and bot.upload(b"x")["size"] == 1
    finally:
        count(-a_disk)


def test_the_manual(fleet, bot):
    def run(*command, **env):
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
        return subprocess.check_output(
            command, cwd=fleet.root, env=fleet.env | env | {"PATH": path}, text=True
        )

    need("curl")
    assert run(sys.executable, "-c", examples(PAGE, "python")[1]).split() == ["200.0", "200.0"]
    assert bot.call("orders.count", {"month": "May"}).data == 2
    handle, shown = (
        bot.call("orders.export", {"month": "2026-03"}, user="dana").data,
        examples(PAGE, "json")[0],
    )
    assert handle | {"file": ""} == json.loads(shown) | {"file": ""}
    env = {"FILE": handle["file"], "REACH_URL": fleet.gateway.url, "REACH_KEY": fleet.gateway.key()}
    assert run("sh", "-ec", examples(PAGE, "sh")[0], **env).count("text/csv") == 2
    assert len({(fleet.root / name).read_bytes() for name in ("march.csv", "copy.csv", "again.csv")}) == 1
