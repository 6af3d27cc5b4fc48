"""Stopping a forked process at a chosen step of a save."""

import itertools
import os
import signal
import sys
import threading


def in_child(function):
    """Return the exit code of a forked process that calls the function."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 1
    try:
        function()
        code = 0
    finally:
        os._exit(code)


def stop_at(step, how):
    """Act just before the process's nth call that opens, writes, syncs, renames or removes."""
    calls = itertools.count()
    watched = {"open", "pwritev", "fsync", "rename", "replace", "unlink", "mkdir"}

    def watch(frame, event, function):
        ours = frame.f_globals["__name__"].startswith(("quantkeep", "pathlib"))
        if event == "c_call" and ours and function.__name__ in watched and next(calls) == step:
            how()

    threading.setprofile(watch)
    sys.setprofile(watch)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt
