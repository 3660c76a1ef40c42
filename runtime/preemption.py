"""Turns a stop signal into a save."""

import _thread
import atexit
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NoReturn

from runtime.console import Interrupted, UserError, print_if_open, warn
from runtime.distributed import all_gather_object, leave_ranks
from runtime.env import rank
from runtime.saving import Checkpointer

GRACE_S = 3.0  # how long a signal waits for the end of a step. Docker kills after 10 s, and torchrun after 30.
# SIGHUP is a dropped ssh session, and SIGUSR1 is SLURM's warning. Windows has neither.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


def _release_signals() -> None:
    """A forked child would swallow its own stop signals, and the run would take them for its own."""
    if any(isinstance(getattr(signal.getsignal(number), "__self__", None), Preemption) for number in STOP_SIGNALS):
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:  # Ctrl-C and a hang-up reach the run too, which answers them.
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_signals)


class _Unwinding(BaseException):
    """Carries an error out of whatever the main thread is doing, past any library's `except Exception`."""


class Preemption:
    """Turns a stop signal into a save: after the step or, if that takes over `GRACE_S`, of the step before.

    A thread keeps the time: Python runs no handler while the main one is in a long kernel or a collective.
    """

    def __init__(self, checkpointer: Checkpointer, clock: Callable[[], float]) -> None:
        self._checkpointer = checkpointer
        self._state = checkpointer.state
        self._clock = clock
        self._saves_alone = rank() == 0 and not checkpointer.config.shard
        self.signal = 0  # As this rank got it
        self.agreed_signal = 0  # As all ranks know it
        self._is_overdue = False
        self._has_stopped = False
        self._left = threading.Event()
        self._leaving = threading.Lock()  # the lock is taken once
        self._error: BaseException | None = None  # for the main thread to raise

    def control_flags(self) -> dict[str, float]:
        return {number.name: self.signal == number for number in STOP_SIGNALS}

    def update_state(self, stats: Mapping[str, float]) -> None:
        self.agreed_signal = next((number for number in STOP_SIGNALS if stats[number.name]), self.agreed_signal)

    def check_signals(self, is_slow: bool = False) -> None:
        """Saves and exits if a stop signal has waited longer than GRACE_S. Under `shard`, every rank must call it."""
        with self._checkpointer.lock:  # waits for a rescue: on a GPU, each of its copies would queue behind our work
            pass
        must_sync = self._checkpointer.config.shard and (is_slow or self._state.step_s > GRACE_S)
        if must_sync and (number := max(all_gather_object(self.signal if self._is_overdue else 0))):
            self._checkpointer.emergency_save()
            self.stop(number)

    def stop(self, signal_number: int) -> None:
        """Ends the run. Every rank calls it, once they have saved."""
        self._checkpointer.wait()
        all_gather_object(None)  # if a rank left sooner, torchrun would stop the one that writes
        raise self._interruption(signal_number)

    def fail_together(self, message: str) -> NoReturn:
        """A sharded run needs all ranks to save, so they do it now. Otherwise rank 0 saves alone, as the run ends."""
        if self._checkpointer.config.shard:
            self._checkpointer.emergency_save()
            if self._state.step:
                self._warn_of_failure()
            all_gather_object(None)  # If a rank left sooner, torchrun would stop the one that writes.
        raise UserError(message)

    def _warn_of_failure(self) -> None:
        warn(f"the run failed, but is saved at step {self._state.step}: the same command resumes it.{self._caveat}")

    @property
    def _caveat(self) -> str:
        folder = self._checkpointer.folder
        return " Leave out --overwrite." if folder.config.overwrite and not folder.holds_old_run else ""

    def save_after(self, error: BaseException) -> None:
        """As an error ends the run, saves its last whole step if it can."""
        if not self._has_stopped or self._is_overdue:
            atexit.unregister(leave_ranks)  # the others may be in a collective, and leaving would wait for them
        self._checkpointer.drain()  # while a second Ctrl-C can still cut it short
        if isinstance(error, Exception) and not self._has_stopped and self._saves_alone and self._checkpointer.unsaved:
            with suppress(Exception):  # the first error is the one to show
                self._checkpointer.emergency_save()
            if not self._checkpointer.unsaved:
                self._warn_of_failure()

    def _interruption(self, signal_number: int) -> Interrupted:
        self._has_stopped = True
        outcome = "Stopped and saved" if self._state.step > 0 and not self._checkpointer.unsaved else "Stopped"
        message = f"{outcome} at step {self._state.step}. Run the same command to resume.{self._caveat}"
        return Interrupted(message, signal_number)

    @contextmanager
    def signals_caught(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # no other may set handlers
                reader, writer = socket.socketpair()
                writer.setblocking(False)
                watcher = threading.Thread(target=self._watch, args=(reader,), daemon=True)
                watcher.start()
                undo.callback(watcher.join, 1)  # if it freed the model as Python exits, the process would abort
                undo.callback(self._left.set)
                undo.enter_context(writer)
                for number in STOP_SIGNALS:
                    if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                        undo.callback(signal.signal, number, signal.signal(number, self._handle))
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            try:
                yield
            except _Unwinding as unwinding:
                raise unwinding.args[0] from None

    def _handle(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number
        if error := self._error:
            self._error = None
            raise _Unwinding(error)

    def _watch(self, reader: socket.socket) -> None:
        """Python writes each signal's number to this socket at once, whatever the main thread is doing."""
        with reader:
            numbers = (byte[0] for byte in iter(partial(reader.recv, 1), b""))
            heard = (number for number in numbers if number in STOP_SIGNALS)
            if not (first := next(heard, 0)):
                return
            self.signal = first
            first_at = self._clock()
            rescuer = threading.Thread(target=self._rescue, daemon=True)
            rescuer.start()
            # torchrun passes a second Ctrl-C on as SIGTERM. It also passes on the first, so one `pkill` comes twice.
            has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
            for number in heard:
                is_repeated = self._clock() > first_at + 0.5 if has_launcher else number == signal.SIGINT
                if first == signal.SIGINT and is_repeated:
                    self._leave(KeyboardInterrupt())
            rescuer.join()

    def _rescue(self) -> None:
        """Saves if the run has not ended in time. The other ranks stay, as rank 0's device may wait for them."""
        self._is_overdue = not self._left.wait(GRACE_S)
        with self._checkpointer.lock:
            if not self._is_overdue or not self._saves_alone or self._has_stopped:
                return
            try:
                self._checkpointer.emergency_save()
                interruption = self._interruption(self.signal)
            except UserError as error:
                interruption = Interrupted(f"error: {error}", self.signal)
        self._leave(interruption)

    def _leave(self, error: BaseException) -> None:
        """Raises the error in the main thread. If that stays busy, it ends the process, unless that is a notebook's."""
        if self._left.is_set() or not self._leaving.acquire(blocking=False):
            return
        self._error = error
        _thread.interrupt_main()
        if not self._left.wait(1) and "ipykernel" not in sys.modules:
            print_if_open(f"{error}\n", sys.stderr)
            os._exit(128 + self.signal)
