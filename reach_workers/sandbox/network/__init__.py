"""Keeping a sandbox to the hosts and ports that it declares.

A sandbox that runs tool code installs the filter in `seccomp`. From then on it can neither create nor connect
a socket: the kernel passes each such system call to its `supervisor`, a thread of the worker, which checks
the `rules` and does the work for it. Once a TCP or Unix socket is connected, the supervisor is not involved.
"""
