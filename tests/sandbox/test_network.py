"""What a tool can and cannot connect to, by address. Every server here is the test's own."""

import os
import platform
import socket
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from reach_workers.sandbox import protocol
from reach_workers.sandbox.confinement import in_force
from reach_workers.sandbox.network import seccomp
from tests.sandbox.harness import eventually, python_spec
from tests.support.kernel import needs_landlock
from tests.support.postgres import Postgres

pytestmark = needs_landlock("hosts")

RUNS = """
    import ctypes, errno, socket, struct, subprocess, threading
    from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM
    def t(code):
        names = globals() | {"libc": ctypes.CDLL(None, use_errno=True), "result": None}
        exec(code, names)
        return names["result"]
"""


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def listen(address, kind=socket.SOCK_STREAM):
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            server = stack.enter_context(
                socket.socket(socket.AF_UNIX if type(address) is str else family, kind)
            )
            if kind == socket.SOCK_STREAM:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # see `port`
            server.bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen(4096)
            server.settimeout(10)
            return server

        yield listen


@pytest.fixture
def port():
    """A TCP port kept for `listen` on every address: one that is free on one may be taken on another."""
    with socket.socket(socket.AF_INET6) as holder:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("::", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def short():
    """A Unix socket's path may have only 107 bytes."""
    with TemporaryDirectory() as folder:
        yield Path(folder).resolve()


def untouched(server):
    server.setblocking(False)
    try:
        server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(100)
    except BlockingIOError:
        return True
    return False


def refusal(box, code):
    return box.run(code=code).error.message


def test_a_tool_with_no_network_reaches_nothing_by_any_protocol(python_tool, listen, short):
    tcp, udp = listen(("127.0.0.1", 0)), listen(("127.0.0.1", 0), socket.SOCK_DGRAM)
    unix, abstract = listen(f"{short}/s"), listen(f"\0{short}")
    datagrams = listen(f"{short}/d", socket.SOCK_DGRAM)
    to_tcp, to_udp = tcp.getsockname(), udp.getsockname()
    box = python_tool(RUNS)
    for code, said in {
        f"socket.socket(AF_INET, SOCK_STREAM, 262).connect({to_tcp})": "only TCP, UDP and Unix",
        f"socket.socket().connect({to_tcp})": f'network: ["127.0.0.1:{to_tcp[1]}"]',
        f"socket.socket(AF_UNIX).connect('{short}/s')": f'network: ["{short}/s"]',
        f"socket.socket(AF_UNIX).connect('\\0{short}')": "abstract",
        f"socket.socket(AF_INET, SOCK_DGRAM).sendto(b'x', {to_udp})": f":{to_udp[1]}",
        f"socket.socket(AF_INET, SOCK_DGRAM).sendmsg([b'x'], [], 0, {to_udp})": f":{to_udp[1]}",
        f"s = socket.socket(AF_INET, SOCK_DGRAM); s.connect({to_udp}); s.send(b'x')": f":{to_udp[1]}",
        f"os.symlink('{short}/s', p := os.environ['HOME'] + '/l'); os.chdir(os.environ['HOME'])\n"
        "socket.socket(AF_UNIX).connect('l')": f'network: ["{short}/s"]',
        "socket.socket().listen()": "may not listen",
    }.items():
        box.refusals.clear()
        assert refusal(box, code) and said in box.refusals[0], code
    assert refusal(box, f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {to_tcp})")
    assert refusal(box, f"socket.socket().sendmsg([b'x'], [], socket.MSG_FASTOPEN, {to_tcp})")
    box.run(code=f"socket.socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', '{short}/d')")
    box.run(code=f"a, b = socket.socketpair(AF_UNIX, SOCK_DGRAM); a.sendto(b'x', '{short}/d')")
    box.run(code=f"s = socket.socket(AF_INET, SOCK_DGRAM); s.dup().sendto(b'x', {to_udp}); time.sleep(0.1)")
    assert all(map(untouched, (tcp, udp, unix, abstract, datagrams)))


def test_a_declared_port_is_open_on_the_declared_host_only(python_tool, listen, port):
    declared = listen(("127.0.0.2", port))
    others = [listen((host, port)) for host in ("127.0.0.3", "127.0.0.1", "::1")]
    box = python_tool(RUNS, network=(f"127.0.0.2:{port}",))
    for host in ("127.0.0.2", "::ffff:127.0.0.2"):
        box.data(code=f"socket.create_connection(({host!r}, {port})).close()")
        with declared.accept()[0] as connection:
            assert connection.recv(1) == b""  # no copy of the socket keeps it open
    for host in ("127.0.0.3", "::ffff:127.0.0.3", "0.0.0.0", "::", "::ffff:0.0.0.0", "::1", "localhost"):
        assert "PermissionError" in refusal(box, f"socket.create_connection(({host!r}, {port}))")
    assert f'network: ["127.0.0.3:{port}"]' in box.refusals[0]
    assert all(map(untouched, others))


@pytest.mark.parametrize("host", ["[::1]", "[0:0::1]", "localhost", "*"])
def test_ipv6(python_tool, listen, host):
    port = listen(("::1", 0)).getsockname()[1]
    box = python_tool(RUNS, network=(f"{host}:{port}",))
    assert box.data(code=f"result = socket.create_connection(('::1', {port})).getpeername()[0]") == "::1"


def test_changing_the_address_in_another_thread_gains_nothing(python_tool, listen, port):
    listen(("127.0.0.2", port))
    other = listen(("127.0.0.3", port))
    box = python_tool(RUNS, network=(f"127.0.0.2:{port}",))
    code = f"""if True:
        raw = struct.pack("H", AF_INET) + ({port}).to_bytes(2) + socket.inet_aton("127.0.0.2")
        address = ctypes.create_string_buffer(raw, 16)
        sys.setswitchinterval(1e-5)
        def flip():
            while len(result) < 300:
                address[7] = 5 - address[7][0]
        result = []
        threading.Thread(target=flip).start()
        while len(result) < 300:
            with socket.socket() as each:
                result.append(libc.connect(each.fileno(), address, 16))
    """
    assert set(box.data(code=code)) == {0, -1}
    assert untouched(other)


def test_the_ways_around_the_filter_are_closed(python_tool):
    box = python_tool(RUNS)
    failing = "result = libc.syscall({}), errno.errorcode[ctypes.get_errno()]".format
    assert box.data(code=failing("425, 1, bytes(120)")) == [-1, "ENOSYS"]  # io_uring_setup
    assert "PermissionError" in refusal(box, "socket.socket().setsockopt(0, socket.IP_OPTIONS, bytes(4))")
    if platform.machine() == "x86_64":
        assert box.data(code=failing("317, 1, 8, 0")) == [-1, "EACCES"]  # a seccomp listener of its own
        assert box.data(code=failing("0x40000000 + 41, 2, 1, 0")) == [-1, "ENOSYS"]  # x32's socket


def test_sockets_behave_as_they_do_outside(python_tool, listen):
    server = listen(("127.0.0.1", 0))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        box = python_tool(RUNS, network=("127.0.0.1:*",))
        code = f"""if True:
            s = socket.socket()
            s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            first = errno.errorcode[s.connect_ex({closed.getsockname()})]
            s.connect({server.getsockname()})
            again = errno.errorcode[s.connect_ex({server.getsockname()})]
            nodelay = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            result = first, again, nodelay, os.get_blocking(s.fileno()), s.get_inheritable()
        """
        assert box.data(code=code) == ["ECONNREFUSED", "EISCONN", 1, True, False]


def test_a_client_may_choose_its_source_address_but_not_a_port(python_tool, listen):
    address = listen(("127.0.0.1", 0)).getsockname()
    box = python_tool(RUNS, network=(f"127.0.0.1:{address[1]}",))
    code = f"result = socket.create_connection({address}, source_address=('127.0.0.2', 0)).getsockname()[0]"
    assert box.data(code=code) == "127.0.0.2"
    assert "PermissionError" in refusal(box, "socket.create_server(('127.0.0.1', 0))")
    assert "may not listen" in box.refusals[-1]
    for server in ("socket.create_server({})", "import socketserver; socketserver.TCPServer({}, None)"):
        assert "may not listen" in refusal(box, server.format(("127.0.0.2", address[1])))


def test_frequent_signals_fail_no_connection(python_tool, listen):
    address = listen(("127.0.0.1", 0)).getsockname()
    code = f"""if True:
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        result = []
        for number in range(300):
            with socket.socket() as s:
                s.settimeout(5 if number % 3 else None)
                assert not (s.connect if number % 2 else s.connect_ex)({address})
                result.append(s.send(b"a"))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert python_tool(RUNS, network=("127.0.0.1:*",)).data(code=code) == [1] * 300


@pytest.mark.parametrize(
    "waits", ["socket.socket(AF_INET, SOCK_DGRAM).recvfrom(1)", "socket.socket().connect({})"]
)
def test_an_alarm_ends_a_wait_for_the_network(python_tool, waits):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        code = f"""if True:
            import signal
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            {waits.format(full.getsockname())}
        """
        with socket.create_connection(full.getsockname()):
            assert "ZeroDivisionError" in refusal(python_tool(RUNS, network=("127.0.0.1:*",)), code)


@pytest.mark.parametrize(("scope", "supervises"), [(1, True), (2, False), (3, False)])
def test_a_strict_yama_is_known_to_rule_out_a_supervisor(monkeypatch, tmp_path, scope, supervises):
    (tmp_path / "ptrace_scope").write_text(f"{scope}\n")
    monkeypatch.setattr(seccomp, "PTRACE_SCOPE", tmp_path / "ptrace_scope")
    monkeypatch.setattr(seccomp, "can_supervise", seccomp.can_supervise.__wrapped__)
    assert ("hosts" in in_force()) == supervises


def test_an_established_connection_needs_no_supervisor(python_tool, listen):
    server = listen(("127.0.0.1", 0))
    box = python_tool(RUNS, network=("127.0.0.1:*",))
    box.data(code=f"sys.kept = socket.create_connection({server.getsockname()})")
    box.supervisor.close()
    eventually(lambda: box.run(code="socket.socket()").error)
    box.data(code="sys.kept.send(b'a'); sys.kept.sendmsg([b'b']); os.write(sys.kept.fileno(), b'c')")
    with server.accept()[0] as connection:
        assert connection.recv(3, socket.MSG_WAITALL) == b"abc"


def test_sockets_that_were_never_connected_do_not_pile_up_in_the_worker(python_tool):
    box = python_tool(RUNS)
    before = psutil.Process().num_fds()
    box.data(code="for _ in range(400): socket.socket().close(); socket.socket(AF_INET, SOCK_DGRAM).close()")
    eventually(lambda: psutil.Process().num_fds() <= before)


def test_declared_udp_goes_both_ways(python_tool, listen):
    server = listen(("127.0.0.2", 0), socket.SOCK_DGRAM)
    address = server.getsockname()

    def echo():
        for _ in range(3):
            data, source = server.recvfrom(100)
            server.sendto(data.upper(), source)

    threading.Thread(target=echo, daemon=True).start()
    box = python_tool(RUNS, network=(f"127.0.0.2:{address[1]}",))
    code = f"""if True:
        s = socket.socket(AF_INET, SOCK_DGRAM)
        s.sendto(b"a", {address})
        first, source = s.recvfrom(9)
        s.sendmsg([b"b", b"c"], [], 0, {address})
        second = s.recvmsg(9)[0]
        s.connect({address})
        os.write(s.fileno(), b"d")
        result = (first + second + os.read(s.fileno(), 9)).decode(), source
    """
    assert box.data(code=code) == ["ABCD", list(address)]


def test_a_declared_unix_socket_is_reached_and_its_neighbour_is_not(python_tool, listen, short):
    declared, neighbour = listen(f"{short}/a"), listen(f"{short}/b")
    box = python_tool(RUNS, network=(f"{short}/a",), write=(str(short),))
    box.data(code=f"socket.socket(AF_UNIX).connect('{short}/a')")
    assert "PermissionError" in refusal(box, f"socket.socket(AF_UNIX).connect('{short}/b')")
    assert not untouched(declared) and untouched(neighbour)


def test_a_tools_own_processes_talk_to_each_other(python_tool, short):
    box = python_tool(RUNS, write=(str(short),))
    child = "import socket, sys; s = socket.socket(1); s.connect(eval(sys.argv[1])); s.send(b'hi')"
    for address in ("own", f"{short}/own", f"\0{os.getpid()}-own"):
        code = f"""if True:
            os.chdir(os.environ["HOME"])
            server = socket.create_server({address!r}, family=AF_UNIX)
            server.listen(5)
            subprocess.run([sys.executable, "-IS", "-c", {child!r}, {repr(address)!r}], check=True)
            result = server.accept()[0].recv(2).decode()
        """
        assert box.data(code=code) == "hi"
    pair = "a, b = socket.socketpair(AF_UNIX, {}); a.send(b'hi'); result = b.recv(2).decode()".format
    assert box.data(code=pair("SOCK_STREAM")) == box.data(code=pair("SOCK_DGRAM")) == "hi"
    code = """if True:
        import multiprocessing
        os.environ["TMPDIR"] = "{}"
        with multiprocessing.get_context("fork").Manager() as manager:
            result = manager.dict(a=1)["a"]
    """
    assert box.data(code=code.format(short)) == 1
    assert not box.refusals


def test_psycopg_works_unchanged(python_tool):
    source = """
        import psycopg
        def t(url):
            with psycopg.connect(url) as connection:
                return connection.execute("select 42").fetchone()[0]
    """
    with Postgres() as postgres:
        url = postgres.url().replace("127.0.0.1", "localhost")
        port = url.rpartition(":")[2].partition("/")[0]
        assert python_tool(source, network=(f"localhost:{port}",)).data(url=url) == 42
        box = python_tool(source, network=(f"127.0.0.2:{port}",))
        assert box.run(url=url).error and f'network: ["127.0.0.1:{port}"]' in "".join(box.refusals)


def test_without_a_supervisor_only_a_tool_with_no_network_runs(root, start, listen, short):
    unix = listen(f"{short}/s")
    box = start(python_spec(root, RUNS), supervised=False, unconfined=False).define()
    assert "PermissionError" in refusal(box, f"socket.socket(AF_UNIX).connect('{short}/s')")
    assert "PermissionError" in refusal(box, "socket.socket(AF_INET, SOCK_DGRAM)")
    assert box.data(code="result = len(socket.socketpair())") == 2 and untouched(unix)
    with closing(
        start(python_spec(root, RUNS, network=("127.0.0.1:1",)), supervised=False, unconfined=False)
    ) as refused:
        assert isinstance(refused.greeting, protocol.SetupFailed) and refused.greeting.not_confined
        assert "REACH_UNCONFINED=1" in refused.greeting.message
