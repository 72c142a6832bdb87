"""The Python side of first use. The bindings call it once the driver has loaded."""

import atexit
import sys
import threading

from streamcopy import _core
from streamcopy._config import profiles, settings

_lock = threading.RLock()
_started = False


def start() -> None:
    global _started
    if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        raise RuntimeError("streamcopy needs the GIL; unset PYTHON_GIL=0, or drop -X gil=0")
    _core.settings()  # A bad variable fails here, before anything is queued.
    with _lock:
        if _started:
            return
        if not sys.is_finalizing():
            _core.start_releases()
            atexit.register(_core.stop_releases)
        _started = True
        settings.warn_of_unknown_variables()
        profiles.apply()
