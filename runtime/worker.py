"""Runs users' functions in a process of their own, so that nothing that they do can disturb a run.

There they may fork, change the folder, seed a generator, set an alarm, hold the interpreter's lock or crash.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar

from runtime.console import UserError
from runtime.preemption import GRACE_S, STOP_SIGNALS
from runtime.user_code import Mistake, serve

Result = TypeVar("Result")
POLL_S = 0.1  # A thread that waits can be stopped only between two waits.


class Worker:
    """The process ends once this object is dropped, or the thread that made it has ended."""

    def __init__(self, purpose: str) -> None:
        """`purpose` names what it runs, for messages."""
        self._numbers = count()
        self._requests = SimpleQueue[bytes]()
        self._pending: dict[int, Future[Any]] = {}
        self._failure = Future[None]()
        # In a session of its own it gets no Ctrl-C, which the run answers, and its children can be ended with it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _program()], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        # The threads get the parts, as they would keep the whole from being dropped.
        threading.Thread(target=_send, args=(self._process, self._requests), daemon=True).start()
        receiving = (self._process, self._pending, self._failure, purpose)
        threading.Thread(target=_receive, args=receiving, daemon=True).start()
        weakref.finalize(self, _end, self._process, self._requests)

    @property
    def has_ended(self) -> bool:
        return self._failure.done()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Calls one of our functions on the process's main thread. If that returns a Future, its result is sent."""
        number = next(self._numbers)
        future = self._pending[number] = Future[Any]()
        if self.has_ended:
            _fail(self._pending, self._failure)
        self._requests.put(pickle.dumps((number, function, arguments)))
        return future

    def result(self, future: Future[Result], while_waiting: Callable[[], object] = lambda: None) -> Result:
        try:
            while not wait([future], POLL_S).done:
                while_waiting()
        except BaseException:  # The run is stopping, and the function might never return.
            self.kill()
            raise
        return future.result()

    def kill(self) -> None:
        _kill(self._process)
        wait([self._failure], 1)


def _program() -> str:
    """It finds modules as this process does. A bundle's loader has the lines that make its library importable."""
    lines = [
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}",
        getattr(sys.modules[__name__].__loader__, "bootstrap", ""),
        f"from {serve.__module__} import serve; serve()",
    ]
    return "\n".join(lines)


def _send(process: Any, requests: SimpleQueue[bytes]) -> None:
    """It has a thread, since a process that is stuck lets the pipe fill up."""
    with suppress(OSError), process.stdin:
        while request := requests.get():
            process.stdin.write(request)
            process.stdin.flush()


def _receive(process: Any, pending: dict[int, Future[Any]], failure: Future[None], purpose: str) -> None:
    with suppress(EOFError, pickle.UnpicklingError), process.stdout:
        while True:
            number, result = pickle.load(process.stdout)
            if isinstance(result, Mistake):
                pending.pop(number).set_exception(UserError(str(result)))
            else:
                pending.pop(number).set_result(result)
    status = process.wait()
    if -status in STOP_SIGNALS:  # SLURM signals all processes of a job, and the run is about to stop by itself.
        time.sleep(2 * GRACE_S)
    failure.set_exception(UserError(f"{purpose} ended its process, with status {status}: fix it."))
    _fail(pending, failure)


def _fail(pending: dict[int, Future[Any]], failure: Future[None]) -> None:
    with suppress(KeyError):
        while True:
            _, future = pending.popitem()
            future.set_exception(failure.exception())


def _end(process: subprocess.Popen[bytes], requests: SimpleQueue[bytes]) -> None:
    """It gets a moment to close its files."""
    requests.put(b"")
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
        return
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
