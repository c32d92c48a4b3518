"""An MCP server of the first revision, on stdio, with no SDK. It dies of any method that it lacks.

Its argument is a folder: `tools.json` there adds to its tools, and it notes what it sees in `seen`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
NAMES = ["answer", "env", "open", "pid", "die", "spin", "wait", "flood"]


def note(text):
    with (FOLDER / "seen").open("a") as file:
        print(text, file=file)


def text(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def page(cursor):
    hints = {"readOnlyHint": True, "idempotentHint": True, "destructiveHint": False}
    tools = [{"name": name, "inputSchema": {"type": "object"}, "annotations": hints} for name in NAMES]
    if (FOLDER / "tools.json").exists():
        tools += json.loads((FOLDER / "tools.json").read_text())
    start = int(cursor or 0)
    return {"tools": tools[start : start + 3]} | (
        {"nextCursor": str(start + 3)} if tools[start + 3 :] else {}
    )


def opened(path):
    try:
        return Path(path).read_text()
    except OSError as error:
        return error.strerror


def call(name, arguments):
    if name == "die":
        note("dying")
        os._exit(3)
    if name == "spin":
        note(f"spinning {os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")
        while True:
            pass
    if name.startswith("answer"):
        answer = json.dumps(arguments["result"]).replace("$TOKEN", os.environ.get("TOKEN", ""))
        return json.loads(answer.replace("$HALF", r"\ud83d"))
    if name not in NAMES:
        return text(arguments)
    answers = {
        "env": lambda: text({"names": sorted(os.environ), "length": len(os.environ.get("TOKEN", ""))}),
        "open": lambda: text([opened(arguments["path"])]),
        "pid": lambda: text([os.getpid()]),
        "flood": lambda: text("x" * (arguments["megabytes"] << 20)),
        "wait": lambda: note("waiting"),
    }
    return answers[name]()


note("started")
print("A banner, which is not JSON", flush=True)
while (FOLDER / "hang").exists():
    time.sleep(0.05)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message["method"], message.get("params", {})
    if "id" not in message:
        note(method)
        continue
    if method == "initialize":
        about = {"name": "old", "version": "1"}
        result = {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": about}
    elif method == "tools/list":
        result = page(params.get("cursor"))
    else:
        result = call(params["name"], params["arguments"])
    if result is not None:
        reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        print(reply.replace('"$LONG"', "1.000000000000000001"), flush=True)
