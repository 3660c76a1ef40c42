"""Reward functions as TRL's users write them. Try each: grpo.py --data=pears.jsonl --reward=rewards.py:NAME"""

import asyncio
import multiprocessing
import os
import tempfile
import time

limit = asyncio.Semaphore(2)


def _score(text):
    return float(len(text) % 3)


def short(completions, **columns):
    return [-len(text) / 10 for text in completions]


def commas(completions, **columns):
    return [float("," in text) for text in completions]


several = [short, commas]


def undecided(completions, answer, **columns):
    return [
        None if int(expected) % 5 == 0 else _score(text) for text, expected in zip(completions, answer, strict=True)
    ]


def scheduled(completions, trainer_state, log_metric, **columns):
    progress = trainer_state.global_step / trainer_state.max_steps
    log_metric("progress", progress)
    return [-len(text) * progress for text in completions]


async def limited(completions, **columns):
    async def judge(text):
        async with limit:
            await asyncio.sleep(0.001)
            return _score(text)

    return await asyncio.gather(*map(judge, completions))


def pooled(completions, **columns):
    with multiprocessing.Pool(2) as pool:
        return pool.map(_score, completions)


def timed_out(completions, **columns):
    child = multiprocessing.Process(target=time.sleep, args=(1000,))
    child.start()
    child.join(0.3)
    child.terminate()
    child.join()
    return [_score(text) for text in completions]


def elsewhere(completions, **columns):
    os.chdir(tempfile.mkdtemp())
    return [_score(text) for text in completions]


def edits_ids(completions, completion_ids, **columns):
    for ids in completion_ids:
        ids.pop()
    return [_score(text) for text in completions]


def by_index(completions, **columns):
    return dict.fromkeys(range(len(completions)), 1.0)


def never_ends(completions, **columns):
    return [float(9**9**9 % 2) for _ in completions]
