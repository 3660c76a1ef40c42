"""Continuous batching: a sample that has finished gives its slot to the next one that waits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field

import core
from inference.completion import Completion
from inference.sampling import noise_keys
from inference.slots import Admission, Slots
from inference.stops import Stops
from inference.tools import Episode
from runtime.kernels import without_cudnn
from runtime.worker import POLL_S


@dataclass(frozen=True, kw_only=True)
class Decoding:
    sampler: core.Sampler
    max_new_tokens: int
    num_samples: int = 1  # of each prompt
    stop: Sequence[str] = ()
    seed: int = 0
    batch_size: int | None = None  # the most rows that are decoded at once; by default what fits
    continues: bool = False  # the text follows its prompt directly, and so keeps a leading space
    compiled: bool = False


@dataclass(eq=False)
class Sample:
    prompt: Sequence[int]
    prompt_number: int
    number: int
    episode: Episode | None = None  # if its calls are run
    ids: list[int] = field(default_factory=list)  # those of this turn that have been read back from the device
    log_probs: list[float] = field(default_factory=list)
    start: int = 0  # the position in its slot of the first token that has not
    position: int = 0  # that of its latest token
    result: Completion | None = None

    @property
    def earlier_ids(self) -> list[int]:
        """Those between the prompt and this turn."""
        return self.episode.ids if self.episode else []


class Scheduler:
    """Keeps the host's side of one wave: which samples wait, which are in the slots, and which call a tool."""

    def __init__(self, slots: Slots, stops: Stops, decoding: Decoding, context: int) -> None:
        self._slots = slots
        self._stops = stops
        self._decoding = decoding
        self._context = context
        self._waiting = deque[list[Sample]]()  # One prompt's samples go in together, to share its prefill.
        self._running: list[Sample] = []  # by slot
        self._calling: dict[Sample, Episode] = {}  # They hold no slot, and are read anew once they have results.

    def run(self, groups: Sequence[list[Sample]], between_steps: Callable[[], object]) -> Iterator[list[Completion]]:
        """Yields the completions of each group, in order."""
        n_slots = self._slots.n_slots
        for group in groups:
            self._waiting.extend(group[i : i + n_slots] for i in range(0, len(group), n_slots))
        for group in groups:
            while not all(sample.result for sample in group):
                with without_cudnn():
                    self.advance()
                between_steps()
            yield [sample.result for sample in group if sample.result]

    def stream(self, group: list[Sample], start: Callable[[list[Admission]], None]) -> Iterator[None]:
        """Completes one group, which `start` puts into the slots, and yields after each token."""
        start([self._admission(sample) for sample in group])
        self._running = list(group)
        self._collect_finished()
        yield
        while not all(sample.result for sample in group):
            self.advance()
            yield

    def text_so_far(self, sample: Sample) -> str:
        """Returns as much of a sample's text as no later token can change."""
        if sample.result:
            return sample.result.before + sample.result.text
        ids = sample.ids
        if sample in self._running:
            ids = ids + self._unread_ids(self._running.index(sample))
        before = sample.episode.transcript if sample.episode else ""
        return before + self._stops.settled(ids)

    def advance(self) -> None:
        """Fills free slots, takes a few steps, and collects what has finished."""
        self._take_results()
        self._admit()
        if self._running:
            self._slots.run(self._furthest())
            self._collect_finished()
        else:
            calls = (call for episode in self._calling.values() for call in episode.running if not call.done())
            wait(calls, POLL_S, FIRST_COMPLETED)

    def _take_results(self) -> None:
        for sample, episode in list(self._calling.items()):
            if episode.is_waiting:
                continue
            del self._calling[sample]
            sample.result = episode.add_results()
            if not sample.result:
                sample.ids = []
                sample.log_probs = []
                self._waiting.appendleft([sample])

    def _furthest(self) -> int:
        return max(sample.position for sample in self._running)

    def _admit(self) -> None:
        n_free = self._slots.n_slots - len(self._running)
        if n_free < self._slots.n_slots // 8:  # A prefill of one prompt costs nearly as much as one of several.
            return
        admitted: list[Sample] = []
        while self._waiting and len(admitted) + len(self._waiting[0]) <= n_free:
            admitted += self._waiting.popleft()
        if admitted:
            self._slots.admit([self._admission(sample) for sample in admitted])
            self._running += admitted

    def _admission(self, sample: Sample) -> Admission:
        history = [*sample.prompt, *sample.earlier_ids, *sample.ids]
        n_done = len(history) - len(sample.prompt)
        has_overflowed = n_done and len(history) > self._context
        width = max(1, self._context * 3 // 4) if has_overflowed else self._context
        window = history[-width:]
        sample.start = len(window)
        sample.position = len(window) - 1
        n_tokens = min(self._decoding.max_new_tokens, n_done + self._context - len(window) + 1)
        keys = noise_keys(self._decoding.seed, sample.prompt_number, sample.number, n_tokens)
        return Admission(window, history, keys[n_done:])

    def _collect_finished(self) -> None:
        positions, are_running = self._slots.progress()
        for sample, position in zip(self._running, positions, strict=True):
            sample.position = position
        finished = {slot for slot, is_running in enumerate(are_running) if not is_running}
        if self._stops.strings:
            finished |= set(self._at_stop_strings())
        if not finished:
            return
        for slot in finished:
            self._collect(slot)
        for source, target in self._slots.release(sorted(finished), self._furthest()):
            self._running[target] = self._running[source]
        del self._running[self._slots.n_rows :]

    def _unread_ids(self, slot: int) -> list[int]:
        sample = self._running[slot]
        return self._slots.ids(slot, sample.start, sample.position + 1)

    def _at_stop_strings(self) -> Iterator[int]:
        """Yields the slots whose text has a stop string. One in a row's tail may be the prompt's."""
        tails = self._slots.tails(self._stops.most_tokens + self._slots.steps_per_read)
        for slot, (sample, tail) in enumerate(zip(self._running, tails, strict=True)):
            if self._stops.may_be_in(tail) and self._stops.cut(sample.ids + self._unread_ids(slot)):
                yield slot

    def _collect(self, slot: int) -> None:
        sample = self._running[slot]
        sample.ids += self._unread_ids(slot)
        sample.log_probs += self._slots.log_probs(slot, sample.start, sample.position + 1)
        ids = sample.ids
        if cut := self._stops.cut(ids):
            n_tokens, text = cut
            self._end_turn(sample, Completion(ids[:n_tokens], sample.log_probs[:n_tokens], text, "string"))
        elif ids[-1] in self._stops.tokenizer.stop_ids:
            self._end_turn(sample, Completion(ids, sample.log_probs, self._stops.text_of(ids), "eos"))
        elif len(sample.earlier_ids) + len(ids) == self._decoding.max_new_tokens:
            self._end_turn(sample, Completion(ids, sample.log_probs, self._stops.text_of(ids), "length"))
        else:  # It has filled the context.
            self._waiting.appendleft([sample])

    def _end_turn(self, sample: Sample, turn: Completion) -> None:
        turn = turn._replace(begins_in_thought=self._stops.opens_thought(sample.earlier_ids or sample.prompt))
        sample.result = sample.episode.end_turn(turn) if sample.episode else turn
        if sample.episode and not sample.result:
            self._calling[sample] = sample.episode
