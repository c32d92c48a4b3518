import subprocess
import sys
import sysconfig

import pytest

from reach_workers.sandbox.confinement import in_force
from tests.sandbox.harness import python_spec
from tests.support.kernel import needs_landlock

pytestmark = needs_landlock("signals")

EVALUATES = """
    import importlib, socket, subprocess, urllib.request
    from pathlib import Path
    def t(code):
        return eval(code)
"""


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("TEXT = 1")


def refusal(box, code):
    return box.run(code=code).error.message


def test_of_the_project_only_code_is_readable(root, python_tool):
    make(root, "app/code.py", "app/data.csv", ".env", "state/key.py")
    box = python_tool(EVALUATES, private=[root / "state"])
    assert box.data(code="importlib.import_module('app.code').TEXT") == 1
    assert 'paths: {read: ["app/data.csv"]}' in refusal(box, "open('app/data.csv')")
    assert 'paths: {write: ["app"]}' in refusal(box, "open('app/new.txt', 'w')")
    assert 'paths: {write: ["app/code.py"]}' in refusal(box, "open('app/code.py', 'a')")
    for private in (".env", "state/key.py"):
        assert "closed to every tool" in refusal(box, f"open({private!r})")


@pytest.mark.parametrize("access", ["read", "write"])
def test_private_files_stay_closed_inside_a_granted_folder(root, python_tool, access):
    closed = [".env", "state/key", "deep/er/.env", "deep/.env.local", "linked/real"]
    make(root, "notes.txt", "deep/er/notes.txt", *closed)
    (root / "linked/.env").symlink_to("real")
    (root / "shortcut").symlink_to("state")
    box = python_tool(EVALUATES, private=[root / "state"], **{access: (str(root.parent), str(root / ".env"))})
    assert box.data(code="open('notes.txt').read() + open('deep/er/notes.txt').read()") == "TEXT = 1" * 2
    for name in [*closed, "shortcut/key"]:
        for code in (f"open({name!r})", f"open({name!r}, 'w')", f"os.rename({name!r}, 'moved')"):
            assert "PermissionError" in refusal(box, code)


@pytest.mark.parametrize("folder", ["registry", "app"])
def test_private_files_that_appear_among_the_projects_data_stay_closed(root, python_tool, folder):
    make(root / folder, "__init__.py", "data/prices.csv")
    box = python_tool(EVALUATES)
    assert box.data(code=f"open('{folder}/data/prices.csv').read()") == "TEXT = 1"
    for name in (".env", "shop.db", "data/.env", "data/reach.db", "new/tls.key"):
        make(root / folder, name)
        assert "PermissionError" in refusal(box, f"open('{folder}/{name}')")


def test_granted_paths_allow_only_what_they_say(root, python_tool):
    make(root, "in/a.txt")
    box = python_tool(EVALUATES, read=(str(root / "in"),), write=(str(root / "out"), str(root / "log.txt")))
    assert box.data(code="Path('out/b.txt').write_text(Path('in/a.txt').read_text())") == 8
    assert box.data(code="Path('log.txt').write_text('line')") == 4
    assert "PermissionError" in refusal(box, "os.remove('in/a.txt')")


def test_reading_a_file_on_import_is_explained(root, start):
    make(root, "data.csv")
    message = start(python_spec(root, "open('data.csv')", config={"functions": []})).describe()
    assert message.startswith("tools.py:2: PermissionError") and "inside the tool's function" in message


def test_a_granted_file_that_was_replaced_is_explained(root, python_tool):
    make(root, "data.csv", "new.csv")
    box = python_tool(EVALUATES, read=(str(root / "data.csv"),))
    (root / "new.csv").replace(root / "data.csv")
    assert "name a folder of its own" in refusal(box, "open('data.csv')")


def test_ordinary_needs_are_met(python_tool):
    box = python_tool("""
        import mimetypes, socket, sqlite3, subprocess, tempfile, uuid, zoneinfo
        def t():
            with tempfile.NamedTemporaryFile() as file, open(os.devnull, "w"), open("/dev/urandom", "rb"):
                sqlite3.connect(file.name).execute("create table t (a)")
            child = subprocess.check_output([sys.executable, "-c", "import msgspec; print(1)"], text=True)
            shell = subprocess.check_output("echo 2 | cat", shell=True, text=True)
            found = socket.gethostbyname("localhost")
            zone = zoneinfo.ZoneInfo("Asia/Tokyo")
            return [child, shell, found, zone.key, mimetypes.guess_type("a.png")[0]]
    """)
    assert box.data() == ["1\n", "2\n", "127.0.0.1", "Asia/Tokyo", "image/png"]


def test_editable_installs_work_without_exposing_their_project(root, start, tmp_path):
    library = tmp_path / "library"
    make(library, "mylib/__init__.py", "mylib/data.json", "mylib/.env", "notes.txt")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    [packages] = (root / ".venv").glob("lib/*/site-packages")
    ours = sysconfig.get_path("purelib")
    (packages / "editable.pth").write_text(f"import site; site.addsitedir({ours!r})\n{library}\n")
    box = start(python_spec(root, EVALUATES), python=root / ".venv/bin/python").define()
    assert box.data(code="importlib.import_module('mylib').TEXT") == 1
    assert box.data(code=f"open('{library}/mylib/data.json').read()") == "TEXT = 1"
    assert box.data(code="importlib.import_module('importlib.metadata').version('httpx')")
    assert box.data(code="importlib.import_module('numpy').ones(2).size") == 2
    assert box.data(code="bool(importlib.import_module('reach_workers.connectors.python.clients'))")
    for name in ("mylib/.env", "notes.txt"):
        assert "PermissionError" in refusal(box, f"open('{library}/{name}')")


def test_one_sandbox_cannot_touch_another(python_tool):
    box, neighbour = python_tool(EVALUATES), python_tool(EVALUATES)
    pid = neighbour.process.pid
    for code in (f"os.kill({pid}, 0)", f"open('/proc/{pid}/environ')", f"os.listdir('{neighbour.temp}')"):
        assert "PermissionError" in refusal(box, code)
    assert "CapEff:\t0000000000000000" in box.data(code="open('/proc/self/status').read()")


def test_only_declared_ports_are_reached_and_the_error_names_the_line(python_tool, upstream, other):
    source = """
        import urllib.request, aiohttp, httpx
        async def t(how, url):
            if how == "urllib":
                return urllib.request.urlopen(url).status
            if how == "httpx":
                return httpx.get(url).status_code
            if how == "async httpx":
                return (await httpx.AsyncClient().get(url)).status_code
            async with aiohttp.ClientSession() as session:
                return (await session.get(url)).status
    """
    box = python_tool(source, network=(upstream.address,))
    for how in ("urllib", "httpx", "async httpx", "aiohttp"):
        assert box.data(how=how, url=upstream.url) == 200
        blocked = box.run(how=how, url=other.url)
        assert f'network: ["{other.address}"]' in blocked.error.message, how
        assert (blocked.error.type, blocked.transient, blocked.upstream_ok) == ("ToolError", False, None)
    assert not other.seen


def test_confinement_does_not_depend_on_starting_a_program():
    code = """if True:
        import subprocess
        def no_process(*arguments, **options): raise BlockingIOError
        subprocess.Popen = no_process
        from reach_workers.sandbox.confinement import in_force
        print(*in_force())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == in_force()


def test_the_stacks_of_threads_do_not_use_up_the_memory(python_tool):
    source = """
        import threading
        def t():
            done = threading.Event()
            for _ in range(200):
                threading.Thread(target=done.wait).start()
            done.set()
            return len(bytearray(20 << 20))
    """
    assert python_tool(source, memory_mb=128).data() == 20 << 20


RUNS_A_PROGRAM = """
    import subprocess
    def t(command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
"""


def test_a_conda_environment_on_the_path_is_readable_but_for_its_variables(root, start, tmp_path):
    needed, private = ["lib/libz.so", "ssl/openssl.cnf"], ["conda-meta/state", "etc/conda/activate.d/a.sh"]
    for name in ["bin/program", *needed, *private]:
        (tmp_path / "conda" / name).parent.mkdir(parents=True)
        (tmp_path / "conda" / name).write_text(name)
    env = {"PATH": f"{tmp_path}/conda/bin:/usr/bin:/bin"}
    box = start(python_spec(root, RUNS_A_PROGRAM), env=env).define()
    assert [box.data(command=["cat", f"{tmp_path}/conda/{name}"]) for name in needed] == needed
    assert all(box.run(command=["cat", f"{tmp_path}/conda/{name}"]).error for name in private)


def test_a_program_that_reads_its_folder_in_proc_is_told_a_line_that_works(python_tool):
    command = ["cat", "/proc/self/status"]
    assert 'paths: {read: ["/proc"]}' in python_tool(RUNS_A_PROGRAM).run(command=command).error.message
    assert "VmRSS" in python_tool(RUNS_A_PROGRAM, read=("/proc",)).data(command=command)
