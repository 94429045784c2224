"""Stop when told to, but never halfway through moving the results into place."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_received: list[int] = []


@contextmanager
def interruptible() -> Iterator[None]:
    """End the block with KeyboardInterrupt after Ctrl-C or SIGTERM, so that drafts are cleared away.

    Python drops an exception that arises in a finaliser, of which h5py runs many, and libraries may turn it
    into another. So the signal is also remembered, for :func:`stop_if_interrupted`.
    """
    usual_hook = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        _received.append(number)
        raise KeyboardInterrupt

    def hide_interruption(dropped: Any) -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            usual_hook(dropped)

    sys.unraisablehook = hide_interruption
    try:
        with _handled_by(interrupt):
            yield
    except Exception:
        stop_if_interrupted()
        raise
    finally:
        sys.unraisablehook = usual_hook
        _received.clear()


def stop_if_interrupted() -> None:
    """Raise again an interruption that was lost on its way."""
    if _received:
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the block to its end, or not at all if an interruption came before it."""
    with _handled_by(signal.SIG_IGN):
        stop_if_interrupted()
        yield


@contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            # A shell has its background jobs ignore Ctrl-C.
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
