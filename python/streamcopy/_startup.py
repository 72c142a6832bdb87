"""The Python side of first use. The bindings call it once the driver has loaded."""

import atexit
import sys
import threading

from streamcopy import _core, _profiles, _settings

_lock = threading.RLock()
_started = False


def start() -> None:
    global _started
    _core.settings()  # A bad variable fails here, before anything is queued.
    with _lock:
        if _started:
            return
        if not sys.is_finalizing():
            _core.start_releases()
            atexit.register(_core.stop_releases)
        _started = True
        _settings.warn_of_unknown_variables()
        _profiles.apply()
