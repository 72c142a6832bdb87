"""The Python side of first use. The bindings call it once the driver has loaded."""

import atexit
import sys
import threading

from streamcopy import _core, _profiles

_lock = threading.RLock()
_started = False


def start() -> None:
    global _started
    _core.settings()  # A bad variable fails here, before anything is queued.
    with _lock:
        if _started:
            return
        _start_release_thread()
        _started = True
        _profiles.apply()


def _start_release_thread() -> None:
    if sys.is_finalizing():
        return
    thread = threading.Thread(target=_core.run_releases, name="streamcopy-release", daemon=True)

    def stop() -> None:
        if not _core.forked_after_use():
            _core.stop_releases()
            thread.join(timeout=1)

    try:
        thread.start()
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        return  # The interpreter is exiting, so what we hold may as well leak.
    atexit.register(stop)
