"""Runs a command as if the kernel had no Landlock, as under gVisor or a strict container runtime.

python3 tests/support/without_landlock.py scripts/test
"""

import ctypes
import errno
import os
import struct
import sys

_FIRST_CALL, _LAST_CALL = 444, 446  # Landlock's three system calls, on every architecture
_LOAD, _JUMP_IF_AT_LEAST, _JUMP_IF_ABOVE, _RETURN = 0x20, 0x35, 0x25, 0x06
_FAIL_WITH, _ALLOW = 0x0005_0000, 0x7FFF_0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2


def hide_landlock():
    """Installs a seccomp filter that answers ENOSYS, for this thread and every process that it starts."""
    steps = [
        (_LOAD, 0, 0, 0),  # the call's number
        (_JUMP_IF_AT_LEAST, 0, 2, _FIRST_CALL),
        (_JUMP_IF_ABOVE, 1, 0, _LAST_CALL),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_PR_SET_SECCOMP, _FILTER_MODE, program, 0, 0):
        raise OSError(ctypes.get_errno(), "The seccomp filter could not be installed")


if __name__ == "__main__":
    hide_landlock()
    os.execvp(sys.argv[1], sys.argv[1:])
