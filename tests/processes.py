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
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

import core
from bench.patching import patch_everywhere
from loaders import tokenizing, trained_tokenizer
from runtime.files import write_atomically
from runtime.optim import MuonAdamW
from runtime.saving import Checkpointer
from tests.helpers import ROOT, lively_model
from training import dpo_reference, hf_snapshots, rollouts

_FORKS = multiprocessing.get_context("forkserver")

PLACES = {
    "tokenizing": [(tokenizing.CachedSource, "_write_part"), (trained_tokenizer, "train_bpe")],
    "stepping": [(core.Run, "train_step")],
    "evaluating": [(core.Run, "evaluate"), (dpo_reference.Reference, "validate"), (rollouts.Rollouts, "validate")],
    "saving": [(Checkpointer, "_save")],
    "exporting": [(hf_snapshots, "_write_step_folder")],
    "passing": [(core.LanguageModel, "loss")],
}


def start_server():
    """Starts the process that all others are forked from."""
    _FORKS.set_forkserver_preload(["tests.preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1"):  # it does not inherit sys.path
        forkserver.ensure_running()


class Job:
    """One process for each rank, with the environment that torchrun would give it. `plant` is called first in each.

    With `nodes`, each rank works in a folder of its own.
    """

    def __init__(self, script, ranks=1, plant=None, nodes=None, **flags):
        self.processes, self._printed, self._readers = [], [[] for _ in range(ranks)], []
        for number, env in enumerate(_environments(ranks)):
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

    def wait(self, *codes, timeout=90):
        """Waits for the end, and checks each rank's exit code (0 by default). Returns what rank 0 printed."""
        try:
            for waiting in [*self.processes, *self._readers]:
                waiting.join(timeout)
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


def _environments(ranks):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    own = (meeting | {"RANK": str(number), "WORLD_SIZE": str(ranks)} if ranks > 1 else {} for number in range(ranks))
    return [os.environ | env for env in own]


def _drain(pipe, chunks):
    chunks.extend(iter(partial(os.read, pipe.fileno(), 2**16), b""))


def _settle(env, folder, stdout, stderr):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    sys.stdout, sys.stderr = (open(stream, "w", buffering=1, encoding="utf-8") for stream in (1, 2))  # noqa: SIM115
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it


def _be_a_rank(script, flags, env, folder, pipe, plant):
    _settle(env, folder, pipe.fileno(), pipe.fileno())
    if plant:
        plant()
    sys.argv = [f"{script}.py", *(f"--{name}={value}" for name, value in flags.items())]
    core.run_script(importlib.import_module(script).main)


def forked_ranks(arguments, ranks, **options):
    """As `forked`, once for each rank, with the environment that torchrun would give it. Returns rank 0's result."""
    with ThreadPoolExecutor(ranks) as threads:
        first, *_ = threads.map(lambda env: forked(arguments, env=env, **options), _environments(ranks))
    return first


def forked(arguments, *, ok=True, env=None, cwd="."):
    """As `helpers.run` for a command line of Python, where neither a new interpreter nor its exit is the subject."""
    python, *words = map(str, arguments)
    assert python == sys.executable
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdout", "stderr")]
        given = words, dict(env or os.environ), Path(cwd).resolve(), files
        process = _FORKS.Process(target=_be_python, args=given, daemon=True)
        process.start()
        process.join(timeout=300)
        process.kill()
        done = subprocess.CompletedProcess(arguments, process.exitcode, *(file.read_text("utf-8") for file in files))
    assert done.returncode is not None and (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def _be_python(words, env, folder, files):
    if env.get("HF_ENDPOINT") != os.environ.get("HF_ENDPOINT"):
        _forget("huggingface_hub", "transformers")  # they read it as they are imported
    _settle(env, folder, *(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for file in files))
    first, *rest = words
    _import_from(folder if first in ("-c", "-m") else Path(first).resolve().parent, is_alone=True)
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(first, run_name="__main__")


def _forget(*packages):
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _import_from(folder, is_alone):
    _forget("core", "pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample")
    _forget("loaders", "interop", "inference", "evals", "tools", "training", "runtime")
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
    for checkpointer in filter(lambda thing: type(thing) is Checkpointer, gc.get_objects()):
        checkpointer.wait()


def impatient():
    patch_everywhere("GRACE_S", 0.05)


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
    layer = type(lively_model().layers[0])
    plain = layer.forward
    patch_everywhere("is_all_16_bit", lambda *_: True)

    def forward(block, x, *rest):
        if block.training:
            print(f"a layer has weights of {block.mlp.up_proj.weight.dtype} and reads {x.dtype}")
        return plain(block, x, *rest)

    layer.forward = forward


def no_cxx():
    """A plant: Inductor finds no C++ compiler. It has read CXX already."""
    torch._inductor.config.cpp.cxx = ("/no/such/compiler",)


def scalar_kernels():
    """A plant: Inductor neither probes for vector instructions nor compiles their headers: most of its time."""
    torch._inductor.config.cpp.vec_isa_ok = False
    torch._inductor.config.compile_threads = 1


def skewed_clocks():
    """A plant: a step takes 2 s by rank 0's clock and 4 s by rank 1's. Each rank prints the rates that it applies."""
    now, plain = [0.0], MuonAdamW.step
    core.Run = partial(core.Run, clock=lambda: now[0])

    def step(optimizer, rate, skip):
        now[0] += 2 * (1 + core.rank())
        print("rate", rate)
        plain(optimizer, rate, skip)

    MuonAdamW.step = step


def slow_disk(seconds):
    """A plant: each file takes that long to write."""

    def write_slowly(*arguments, **options):
        time.sleep(seconds)
        return write_atomically(*arguments, **options)

    patch_everywhere("write_atomically", write_slowly)
