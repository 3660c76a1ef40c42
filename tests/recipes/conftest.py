"""Fixtures that the tests in this folder share."""

import itertools
import multiprocessing
import time
from collections import namedtuple
from functools import partial

import pytest

from tests import processes
from tests.helpers import CPU, TINY, prose, write_jsonl
from tests.processes import Job
from tests.recipes.helpers import reports


@pytest.fixture(scope="session")
def flags_of(base, tmp_path_factory):
    """For each recipe, a short run that does all that the recipe can do between steps."""
    data = tmp_path_factory.mktemp("data")
    (data / "story.txt").write_text(prose(100), encoding="utf-8")
    (data / "probes.csv").write_text("year,sentence,phrase\n2020,the cat sat on the mat,mat\n")
    for name, seed in (("news", 1), ("web", 2)):
        write_jsonl(data / f"corpus/{name}/a.jsonl", [{"text": text} for text in prose(60, seed).split("\n\n")])
    turns = [[{"role": "user", "content": f"cat {n}"}, {"role": "assistant", "content": "a dog"}] for n in range(60)]
    write_jsonl(data / "chats.jsonl", [{"messages": messages} for messages in turns])
    write_jsonl(
        data / "pairs.jsonl", [{"prompt": f"cat {n}", "chosen": "a dog", "rejected": "a mat"} for n in range(60)]
    )
    (data / "reward.py").write_text("def reward(completions): return [str(turns).count('a') for turns in completions]")
    sampling = {"reward": data / "reward.py", "max_new_tokens": 6, "group_size": 3, "sample_every": 5}
    shared = CPU | {"out": "out", "max_steps": 12, "eval_every": 4, "save_every": 3, "log_every": 1, "patience": 0}
    tuning = shared | {"base": base, "seq_len": 32, "global_tokens": 192, "val_docs": 4}
    return {
        "pretrain": TINY | shared | {"data": data / "story.txt", "vocab_size": 300, "global_tokens": 96},
        "cpt": tuning | {"data": data / "corpus", "probes": data / "probes.csv", "export_hf": True, "keep_last": 2},
        "sft": tuning | {"data": data / "chats.jsonl", "export_hf": True, "keep_every": 5, "sample_every": 0},
        "finetune_mix": tuning | {"data": f"{data / 'corpus/news'},{data / 'chats.jsonl'}", "steps_per_round": 5},
        "dpo": tuning | {"data": data / "pairs.jsonl", "sample_every": 0},
        "grpo": tuning | sampling | {"data": data / "chats.jsonl"},
    }


@pytest.fixture(scope="session")
def whole(flags_of, tmp_path_factory):
    """Gives the `out` of a run that nothing disturbed, and how long each call of each phase took in it."""
    known = {}

    def of(recipe, ranks=1, **changes):
        if (key := repr((recipe, ranks, changes))) not in known:
            folder, (reader, writer) = tmp_path_factory.mktemp("whole"), multiprocessing.Pipe(duplex=False)
            job = Job(recipe, ranks, partial(processes.journal, writer), [folder] * ranks, **flags_of[recipe] | changes)
            writer.close()
            events, seconds = [(phase, time.monotonic()) for phase in reports(reader)], {}
            for (phase, start), (_, stop) in itertools.pairwise(events):
                seconds.setdefault(phase, []).append(stop - start)
            job.wait()
            known[key] = namedtuple("Whole", "out seconds")(folder / "out", seconds)
        return known[key]

    return of
