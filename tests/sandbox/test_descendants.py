"""Finding a sandbox's processes on a kernel that was built without CONFIG_PROC_CHILDREN."""

import subprocess
import sys

PROGRAM = """
import os, subprocess, sys

def hide(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/children"):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(hide)
from reach_workers.sandbox import descendants

command = ["sh", "-c", "sh -c 'echo $$; read line'; exit"]  # both end when their input closes
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
    grandchild = int(child.stdout.readline())
    assert descendants.children(os.getpid()) == {child.pid}
    assert descendants.below(os.getpid()) == {child.pid, grandchild}
assert descendants.children(child.pid) == set()
"""


def test_children_are_found_though_the_kernel_does_not_list_them():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
