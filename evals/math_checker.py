"""Asks math-verify whether two expressions are equal, in a process of its own.

Its own time-out needs the main thread, and nothing stops Python inside a power such as 9^9^9^9.
A process can be ended. That process runs this file's text, so it starts from a bundle too.
"""

import atexit
import faulthandler
import functools
import inspect
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

MAX_SECONDS = 5.0  # of processor time, so a busy machine gives the same result
MAX_BYTES = 2**30
MAX_CHARACTERS = 1000


@functools.lru_cache(maxsize=4096)
def are_equal(given: str, expected: str) -> bool:
    """Both are LaTeX. What cannot be decided within the limits is unequal."""
    if max(len(given), len(expected)) > MAX_CHARACTERS:
        return False
    return _checkers.setdefault(os.getpid(), _Checker()).ask(given, expected)


class _Checker:
    """Keeps one process, which answers one question at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def ask(self, given: str, expected: str) -> bool:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                question = json.dumps([given, expected, MAX_SECONDS])
                self._process.stdin.write(f"{question}\n".encode())
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # After an interruption, a late reply would answer the next question.
                    self.stop()
            return reply.strip() == b"True"

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        path = os.pathsep.join(map(str, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-c", inspect.getsource(sys.modules[__name__])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=sys.prefix,  # A file in the user's folder must not stand in for a module.
            env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0"},
            start_new_session=True,  # Ctrl-C lets a run finish its step, which needs its rewards.
        )
        if not self._process.stdout.readline():  # Importing it here shows why it did not start.
            from runtime.console import UserError, needs

            with needs("comparing mathematical answers", "pip install math-verify"):
                import math_verify  # noqa: F401
            raise UserError("math-verify does not start: pip install -U math-verify.")


_checkers: dict[int, _Checker] = {}  # by process id, since a forked child must not use its parent's


@atexit.register
def _stop_checker() -> None:
    if checker := _checkers.get(os.getpid()):
        checker.stop()


def _serve() -> None:
    """Answers each line of the input with a line, until the parent is gone."""
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process of a job.
    _verify("x+1", "1+x")  # The imports do not count against a question's time.
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # The limit may be lower already, and macOS has none.
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        given, expected, seconds = json.loads(line)
        if sys.platform == "win32":  # It has no timer of processor time.
            faulthandler.dump_traceback_later(seconds, exit=True)
        else:
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        is_equal = False
        with suppress(Exception):
            is_equal = _verify(given, expected)
        faulthandler.cancel_dump_traceback_later()
        print(is_equal, file=replies, flush=True)


def _verify(given: str, expected: str) -> bool:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    # Its way with units would read 4t as 4.
    spelling = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = [LatexExtractionConfig(normalization_config=spelling)]
    gold = parse(f"$${expected}$$", config, extraction_mode="first_match", parsing_timeout=None)
    target = parse(f"$${given}$$", config, extraction_mode="first_match", parsing_timeout=None)
    if not verify(gold, target, timeout_seconds=None):
        return False
    with suppress(TypeError, ValueError):  # It rounds to six places, where all small numbers are 0.
        size = abs(complex(gold[0]))
        if 0 < size < 1e-3:
            return abs(complex(gold[0] - target[0])) <= size * 1e-3
    return True


if __name__ == "__main__":
    _serve()
