"""Makes Ctrl-C end the program, whatever it is doing. Every file is safe against a sudden end."""

import _thread
import os
import signal
import socket
import sys
import threading
import time

from .console import errors

INTERRUPTED = 130
_GRACE_SECONDS = 5


def watch_for_interrupt() -> threading.Event:
    """Starts a thread that ends the process soon after Ctrl-C, and returns the event it sets.

    Python sees the signal only between its own instructions, so not during a compile, and a
    library may catch the exception. So a thread ends the process if the usual way takes too long.
    """
    interrupted = threading.Event()
    sockets = socket.socketpair()
    sockets[1].setblocking(False)
    signal.set_wakeup_fd(sockets[1].fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        while sockets[0].recv(1)[0] != signal.SIGINT:
            pass
        interrupted.set()
        time.sleep(_GRACE_SECONDS)
        if errors.is_terminal:
            os.write(2, b"\x1b[?25h\n")  # A progress bar hides the cursor.
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()
    sys.unraisablehook = _raise_again
    return interrupted


def _raise_again(lost: "sys.UnraisableHookArgs") -> None:
    """Raises Ctrl-C again if Python dropped it in a garbage-collection callback, as JAX has."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(lost)
