"""One stage: runs jobs in processes of their own, within its time, and collects what they give and how they fail."""

import importlib.util
import multiprocessing
import os
import re
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple

import torch

import core
from bench.harness import Figures
from bench.patching import patch_everywhere
from runtime.devices import bytes_available

_STAGE_S = 460.0


class Job(NamedTuple):
    work: Callable[..., Figures]  # called in the new process, in a folder of its own
    arguments: Mapping[str, Any]
    ranks: int = 0  # above 0, that many processes form a group: even one
    shares_cache: bool = False  # the compiler's, with the stage's other jobs: for those that are not timed


class Stage:
    def __init__(self, name: str, shared: Path, device: torch.device, settings: core.Settings) -> None:
        self.shared, self.folder, self.device = shared, shared / name, device.type
        self.quick: bool = settings.quick
        self.gsm8k: str = settings.gsm8k
        self.n_devices = torch.cuda.device_count() if device.type == "cuda" else 1
        self.gib = bytes_available(device) / 2**30
        self.paragraphs: list[str] = []
        self.failures: list[str] = []
        self._deadline = time.monotonic() + _STAGE_S
        # A fork starts at once, which a rehearsal's many jobs need. CUDA does not survive one.
        self._processes: Any = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")
        if device.type != "cuda":
            self._processes.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama"])
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def run(self, jobs: Mapping[str, Job], at_once: int = 1) -> dict[str, Figures]:
        """The figures of the jobs that ended well. The others are noted as failures."""
        results = self._try(jobs, 2 if self.quick else at_once)
        for name, result in results.items():
            if isinstance(result, str):
                self.fail(name, result)
        return {name: result for name, result in results.items() if not isinstance(result, str)}

    def time(self, jobs: Mapping[str, Job]) -> dict[str, Figures]:
        """Those that compile first do so side by side, each into its own cache. Then each is timed alone."""
        compiling = {name: job for name, job in jobs.items() if job.arguments["flags"].get("compile")}
        first_steps = {name: job._replace(arguments={**job.arguments, "steps": 0}) for name, job in compiling.items()}
        cold = self._try(first_steps, at_once=4)  # one that finds no room here compiles in its own turn
        results = self.run(jobs)
        for name, figures in results.items():
            if isinstance(first := cold.get(name), dict):
                figures["cold_first_step_s"] = first["first_step_s"]
        return results

    def is_installed(self, module: str) -> bool:
        if not (found := importlib.util.find_spec(module)):
            self.paragraphs.append(f"`{module}` is not installed, so its rows are left out.")
        return bool(found)

    def fail(self, name: str, cause: str) -> None:
        self.failures.append(f"**Failed: {name}.** {cause}")

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [heading, ["---"] * len(heading), *rows]
        self.paragraphs.append("\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines))

    def target(self, text: str, value: float | None, style: str, is_met: Callable[[float], bool]) -> None:
        result = "not measured"
        if value is not None and not self.quick:
            result = f"{value:{style}}, {'met' if is_met(value) else 'missed'}"
        self.paragraphs.append(f"Target on one H100, {text}: {result}.")

    def close(self) -> None:
        """Keeps the logs, and clears the checkpoints and the compiler's caches."""
        for path in self.folder.glob("*/"):
            shutil.rmtree(path, ignore_errors=True)

    def _try(self, jobs: Mapping[str, Job], at_once: int) -> dict[str, Figures | str]:
        with ThreadPoolExecutor(at_once) as threads:
            try:
                return dict(zip(jobs, threads.map(self._run_one, jobs, jobs.values()), strict=True))
            except KeyboardInterrupt:
                self._deadline = 0  # the jobs are in sessions of their own, and did not hear it
                raise

    def _run_one(self, name: str, job: Job) -> Figures | str:
        if time.monotonic() > self._deadline:
            return "The stage's time was up before it began."
        folder, started = self.folder / re.sub(r"\W+", "_", name), time.monotonic()
        log, result = folder.with_suffix(".log"), folder / "result.json"
        folder.mkdir(exist_ok=True)
        result.unlink(missing_ok=True)
        environments = _environments(job.ranks)
        processes = [self._processes.Process(target=_work, args=(job, folder, env, self.quick)) for env in environments]
        for process in processes:
            process.start()
        while None in (codes := [process.exitcode for process in processes]) and not any(codes):
            if time.monotonic() > self._deadline:
                break
            time.sleep(0.02)
        wall_s = time.monotonic() - started
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and what it started
            process.kill()
            process.join()
        shutil.rmtree(folder / "out", ignore_errors=True)
        print(f"{name}: {wall_s:.0f} s", file=sys.stderr, flush=True)
        if any(codes):
            return f"`{last_line(log.read_text('utf-8', 'replace')) if log.exists() else 'It did not start.'}`"
        if None in codes:
            return "The stage's time was up before it ended."
        return loads(result.read_text()) | {"wall_s": wall_s}


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def _environments(n_ranks: int) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(n_ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(n_ranks)] or [{}]


def _work(job: Job, folder: Path, environment: Mapping[str, str], quick: bool) -> None:
    os.setsid()
    os.chdir(folder)
    cache = (folder.parent if job.shares_cache else folder) / "compiled"
    os.environ.update(environment, TORCHINDUCTOR_CACHE_DIR=str(cache), HF_HUB_OFFLINE="1")
    with folder.with_suffix(".log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if job.ranks:
        patch_everywhere("is_distributed", lambda: True)  # so that even one GPU runs NCCL, DDP and FSDP
    if quick:
        torch.set_num_threads(1)
        torch.compile = lambda function, **_: function  # type: ignore[assignment]
    figures = job.work(**job.arguments)
    if core.rank() == 0:
        Path("result.json").write_text(dumps(figures))
