"""What runs inside a `Worker`: it loads users' Python files and answers requests. It must not import torch."""

import ast
import asyncio
import ctypes
import importlib.util
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_PR_SET_PDEATHSIG = 1
_LOOP_LOCK = threading.Lock()


class Mistake(Exception):
    """It reaches the run as a UserError."""


class Reference(NamedTuple):
    """A user's file, and a name in it."""

    file: str  # as the user wrote it
    path: Path  # absolute, since the code may change the folder
    name: str

    @classmethod
    def of(cls, text: str) -> "Reference":
        """From FILE.py or FILE.py:NAME."""
        file, _, name = text.rpartition(":") if ".py:" in text else (text, "", "")
        return cls(file, Path(os.path.abspath(os.path.expanduser(file))), name)

    @property
    def is_python_file(self) -> bool:
        return self.file.endswith(".py") and "," not in self.name and os.path.isfile(self.path)

    def code(self) -> str:
        """Without comments and layout, which change no result."""
        return ast.unparse(ast.parse(self.path.read_bytes())) + self.name


def serve() -> None:
    """Answers requests until the run closes the pipe."""
    if sys.platform == "linux":  # A function that never returns must not outlive a run that is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests, replies = _take_pipes()
    lock = threading.Lock()

    def reply(number: int, future: Future[Any]) -> None:
        error = future.exception()
        if error and not isinstance(error, Mistake):
            error = Mistake("".join(traceback.format_exception(error)))
        with lock:
            replies.write(pickle.dumps((number, error or future.result())))
            replies.flush()

    while requests.peek():
        number, function, arguments = pickle.load(requests)
        _started(function, arguments).add_done_callback(partial(reply, number))


def _take_pipes() -> tuple[Any, Any]:
    """What users' code prints goes to stderr, since stdout may be JSON. It reads nothing."""
    pipes = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.platform != "win32":  # A child that kept a pipe open would hide the end of this process.
        for pipe in pipes:
            os.register_at_fork(after_in_child=partial(os.dup2, nowhere, pipe))
    return os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")


def _started(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Future[Any]:
    future = Future[Any]()
    try:
        result = function(*arguments)
    except Exception as error:
        future.set_exception(error)
        return future
    if isinstance(result, Future):
        return result
    future.set_result(result)
    return future


def load(reference: Reference) -> ModuleType:
    with blamed_on(reference.file, reference.path):
        return _module(reference.path)


@cache
def _module(path: Path) -> ModuleType:
    """As a script, it may import its neighbours. A process that it spawns finds it by its own name, if that is free."""
    sys.path.insert(0, str(path.parent))
    name = path.stem
    if imported := sys.modules.get(name):
        if getattr(imported, "__file__", None) == str(path):  # Another of the user's files has imported it.
            return imported
        name += f"_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Bytecode is known by the file's size and second, so a quick edit might go unseen.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def named_functions(reference: Reference, name: str) -> list[Callable[..., Any]]:
    """The function of that name, or those in the list of that name."""
    value: Any = getattr(load(reference), name, None)
    functions = list(value) if isinstance(value, list | tuple) else [value]
    if not (functions and all(map(callable, functions))):
        file = reference.file
        raise Mistake(f"{file} has no function {name!r}, or list of functions: add one, or name yours as {file}:NAME.")
    return functions


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


@contextmanager
def blamed_on(what: str, path: Path) -> Iterator[None]:
    """Turns any failure of users' code, even its call of exit(), into a message with the line in their file."""
    try:
        yield
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        detail = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise Mistake(f"{what} raised {type(error).__name__}{place} ({detail}): fix it.") from None


def on_event_loop(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    """All run on one lasting loop, since a semaphore or a client belongs to the first loop that uses it."""
    with _LOOP_LOCK:
        return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
