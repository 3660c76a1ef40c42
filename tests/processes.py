"""Runs recipes in real processes, with faults planted in them.

The processes are forked from one that has imported torch, so each starts in a tenth of a second and not in five.
"""

import ctypes
import gc
import importlib
import itertools
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path

import torch

import core
from interop import step_folders
from loaders import corpus, tokenizing
from tests.helpers import ROOT

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["torch._dynamo", "tqdm.auto", "jinja2", "torch.distributed.fsdp", "tokenizers", "safetensors.torch"]
)

PLACES = {
    "tokenizing": [(tokenizing.CachedSource, "_write_part"), (corpus, "train_bpe")],
    "stepping": [(core.Run, "train_step")],
    "evaluating": [(core.Run, "evaluate")],
    "saving": [(core.Checkpointer, "save")],
    "exporting": [(step_folders, "_write_step_folder")],
    "passing": [(core.LanguageModel, "loss")],
}


class Job:
    """One process for each rank, with the environment that torchrun would give it. `plant` is called first in each.

    With `nodes`, each rank works in a folder of its own.
    """

    def __init__(self, script, ranks=1, plant=None, nodes=None, **flags):
        self.processes, self._printed, self._readers = [], [[] for _ in range(ranks)], []
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        for number in range(ranks):
            env = dict(os.environ) | (meeting | {"RANK": str(number), "WORLD_SIZE": str(ranks)} if ranks > 1 else {})
            reader, writer = _FORKS.Pipe(duplex=False)
            arguments = script, flags, env, Path(nodes[number] if nodes else ".").resolve(), writer, plant
            self.processes.append(_FORKS.Process(target=_be_a_rank, args=arguments, daemon=True))
            self.processes[-1].start()
            writer.close()
            self._readers.append(threading.Thread(target=_drain, args=(reader, self._printed[number]), daemon=True))
            self._readers[-1].start()

    def send(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self, *codes):
        """Waits for the end, and checks each rank's exit code (0 by default). Returns what rank 0 printed."""
        try:
            for waiting in [*self.processes, *self._readers]:
                waiting.join(timeout=90)
        finally:
            self.send(signal.SIGKILL)
        self.printed = [b"".join(chunks).decode() for chunks in self._printed]
        got = [process.exitcode for process in self.processes]
        tails = [text[-1500:] for text in self.printed]
        assert codes == (None,) or got == (list(codes or [0]) * len(got))[: len(got)], "\n".join([str(got), *tails])
        return self.printed[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _drain(pipe, chunks):
    chunks.extend(iter(partial(os.read, pipe.fileno(), 2**16), b""))


def _be_a_rank(script, flags, env, folder, pipe, plant):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(pipe.fileno(), stream)
    sys.stdout, sys.stderr = (open(stream, "w", buffering=1, encoding="utf-8") for stream in (1, 2))  # noqa: SIM115
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
    if plant:
        plant()
    sys.argv = [f"{script}.py", *(f"--{name}={value}" for name, value in flags.items())]
    core.run_script(importlib.import_module(script).main)


def _import_from(folder, is_alone):
    ours = {"core", "pretrain", "cpt", "sft", "finetune_mix", "sample", "loaders", "interop", "evals", "tools"}
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]
    sys.path = [str(folder), *(path for path in sys.path if not (is_alone and Path(path).resolve() == ROOT))]


def imports_from(folder, *, alone=False):
    """A plant: the process takes what this folder has, and the rest from today's code unless it is `alone`."""
    return partial(_import_from, Path(folder).resolve(), alone)


# Where to plant a fault -----------------------------------------------------------------------------------------------


def around(place, before, after=lambda: None):
    for owner, name in PLACES[place]:

        def wrapped(*arguments, _plain=getattr(owner, name), **options):  # noqa: B008
            before()
            result = _plain(*arguments, **options)
            after()
            return result

        setattr(owner, name, wrapped)


def _plant_at(place, number, ranks, actions):
    calls = itertools.count(1)

    def act():
        if next(calls) == number and core.rank() in ranks:
            for action in actions:
                action()

    around(place, act)


def at(place, number, *actions, ranks=range(9)):
    """A plant: the actions happen as those ranks come to that place for that time."""
    return partial(_plant_at, place, number, ranks, actions)


def journal(pipe):
    """A plant: rank 0 reports each phase as it begins, and None as it ends."""
    for phase in PLACES.keys() - {"passing"} if core.rank() == 0 else ():
        around(phase, partial(pipe.send, phase), partial(pipe.send, None))


def fail_writes(first, how):
    """A plant: from that change to `out` on, the disk is "full" (the kernel refuses to write) or "forbidden"."""
    changes, out = itertools.count(1), os.path.abspath("out")

    def audit(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        alters = how == "forbidden" and event in ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove")
        path = os.path.abspath(str(arguments[event == "os.symlink"])) if opens or alters else ""
        is_futile = event in ("os.mkdir", "os.remove") and os.path.lexists(path) == (event == "os.mkdir")
        if path.startswith(out) and not is_futile and next(changes) >= first:
            if how == "forbidden":
                raise PermissionError(13, "Permission denied", path)
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))

    sys.addaudithook(audit)


# What can happen there ------------------------------------------------------------------------------------------------


def signalled(number):
    return partial(signal.raise_signal, number)


def written():
    """Waits until what the run is saving in the background is on the disk."""
    for checkpointer in filter(lambda thing: type(thing) is core.Checkpointer, gc.get_objects()):
        checkpointer.wait()


def impatient():
    core.GRACE_S = 0.05


def stuck():
    """As in a long kernel: the main thread gets no signal, and runs no Python."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    ctypes.CDLL(None).sleep(600)


def ctrl_c_twice():
    for delay in (0.1, 0.3):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()


def bug():
    raise KeyError("a bug on this rank")


def slow_passes(signal_in):
    """A plant: each pass takes longer than the grace period, and SIGTERM comes in one of them."""
    impatient()
    at("passing", signal_in, signalled(signal.SIGTERM), partial(time.sleep, 1))()
    around("passing", partial(time.sleep, 0.03))


def poison(steps):
    """A plant: in these steps rank 1's gradient is not finite, though its loss is."""
    plain, taken = core.LanguageModel.loss, []
    around("stepping", lambda: taken.append(True))

    def loss(model, batch):
        total = plain(model, batch)
        if model.training and core.rank() == 1 and len(taken) in steps:
            total.register_hook(lambda grad: grad * torch.inf)
        return total

    core.LanguageModel.loss = loss


def all_16_bit():
    """A plant: the CPU takes a GPU's precisions, and each layer prints those that it is trained with."""
    core._is_all_16_bit, plain = lambda *_: True, core._Block.forward

    def forward(block, x, *rest):
        if block.training:
            print(f"a layer has weights of {block.mlp.up_proj.weight.dtype} and reads {x.dtype}")
        return plain(block, x, *rest)

    core._Block.forward = forward


def skewed_clocks():
    """A plant: a step takes 2 s by rank 0's clock and 4 s by rank 1's. Each rank prints the rates that it applies."""
    now, plain = [0.0], core.MuonAdamW.step
    core.Run = partial(core.Run, clock=lambda: now[0])

    def step(optimizer, rate, skip):
        now[0] += 2 * (1 + core.rank())
        print("rate", rate)
        plain(optimizer, rate, skip)

    core.MuonAdamW.step = step


def slow_disk(seconds):
    """A plant: each file takes that long to write."""
    plain = core.write_atomically
    core.write_atomically = lambda *arguments, **options: time.sleep(seconds) or plain(*arguments, **options)
