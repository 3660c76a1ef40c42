"""What a model has written after a prompt."""

from typing import NamedTuple

from loaders.read.turns import Message


class Completion(NamedTuple):
    ids: list[int]  # up to and with the stop token, or the token that completes a stop string
    log_probs: list[float]  # of each id, by the model itself: before the temperature, the penalty and any filter
    text: str  # without the stop token or string; with tools, that of the last turn
    stop: str  # "eos", "string", "length", or "turns" at a call past the last that is run
    begins_in_thought: bool = False  # The chat template has opened one.

    # Only where tools are run:
    results: tuple[range, ...] = ()  # the places of the ids that were not sampled; their log-probabilities are 0
    turns: tuple[Message, ...] = ()  # the assistant's and the tools', in TRL's form
    before: str = ""  # the turns before the last, for a person to read
    n_failures: int = 0  # of the calls

    @property
    def is_cut(self) -> bool:
        return self.stop in ("length", "turns")

    @property
    def history(self) -> list[Message]:
        """As turns, with or without tools."""
        return list(self.turns) or [{"role": "assistant", "content": self.text}]

    @property
    def n_calls(self) -> int:
        """Those that have got a result."""
        return sum(turn["role"] == "tool" for turn in self.turns)

    @property
    def is_sampled(self) -> list[bool]:
        """For each id."""
        flags = [True] * len(self.ids)
        for places in self.results:
            flags[places.start : places.stop] = [False] * len(places)
        return flags
