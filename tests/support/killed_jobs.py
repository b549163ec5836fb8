"""Jobs in processes of their own, which can be killed."""

import os
import resource
import signal
import sys
import traceback

import robonb as rb

FINISHED, REFUSED, CRASHED = 0, 3, 4


def start(work, kill_at=None, room=None):
    """Run in a child, which dies at the `kill_at`th change to a file, or cannot write a file of over `room` bytes."""
    if child := os.fork():
        return child
    code, events = FINISHED, iter(range(1, 10**9))

    def watch(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and "w" in str(arguments[1]))
        if is_change and next(events) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room or resource.RLIM_INFINITY,) * 2)
        work()
    except rb.OutputError:
        code = REFUSED
    except BaseException:
        code = CRASHED
        traceback.print_exc()
    os._exit(code)


def ended(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
