"""No recipe trains on what it, a task or a later stage validates on.

Each row or line holds a random fact. It is given away if that is found in the tokens that are trained on.
"""

import importlib
import json
import random
import re
import shutil
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import core
from loaders.read import source as source_module
from runtime.batches import read_rows
from tests.helpers import CPU, TINY, prepared, prose, write_jsonl


def fact(number):
    return "zq" + "".join(random.Random(number).choices("abcdefghijklmnop", k=8))


def facts_in(text):
    return set(re.findall("zq[a-p]{8}", text))


def lines(numbers):
    return [f"{prose(1, n).strip()} It is {fact(n)}.\n" for n in numbers]


def questions(numbers, n_answers=1):
    return [
        {"question": f"Où est le café {fact(n)}?", "answer": f"Number {n * 7 + answer}"}
        for n in numbers
        for answer in range(n_answers)
    ]


def preferences(numbers, rejected="No"):
    return [{"prompt": row["question"], "chosen": row["answer"], "rejected": rejected} for row in questions(numbers)]


@pytest.fixture
def sides(base):
    """The facts that a recipe would train on, and those that it would validate on."""
    tokenizer = core.load_checkpoint(base).tokenizer

    def facts_of(rows):
        return facts_in(tokenizer.decode(np.concatenate([row.inputs for row in rows]).tolist()))

    def sides_of(recipe, data, **flags):
        if recipe == "pretrain":
            with mock.patch("pretrain.EvalTasks.score"):
                _, *windows = prepared(data, base=base, **flags)
            return [facts_in(tokenizer.decode(rows._read([0], [0], rows.n_tokens)[0][0].tolist())) for rows in windows]
        module = importlib.import_module(recipe)
        with mock.patch.object(module, "print_dry_run") as dry_run:
            module.main(base=base, data=data, dry_run=True, **CPU | flags)
        rows = dry_run.call_args.args[2]
        if recipe == "grpo":
            return [facts_in(" ".join(tokenizer.decode(e.ids) for e in side)) for side in (rows.trained, rows.held_out)]
        val = [row for own in rows.val_sets.values() for row in read_rows(own, range(len(own)))]
        trained = [row for s in rows.sources if len(s.rows) for row in read_rows(s.rows, range(len(s.rows)))]
        return facts_of(trained), facts_of(val)

    return sides_of


def assert_apart(trained, val, least_trained):
    assert val
    assert not trained & val
    assert len(trained) >= least_trained


@pytest.mark.parametrize("dedup", [True, False])
@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_a_book_and_its_edition_with_page_marks_stay_on_one_side(sides, recipe, dedup):
    book = lines(range(400))
    Path("books").mkdir()
    Path("books/a.txt").write_text("".join(book), "utf-8")
    paged = [line + f"[Page {n // 9}]\n" * (n % 9 == 0) for n, line in enumerate(book)]
    Path("books/b.txt").write_text("A new edition\n" + "".join(paged).replace(" mat ", "\nmat "), "utf-8")
    assert_apart(*sides(recipe, "books", dedup=dedup), least_trained=200)


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "finetune_mix", "grpo"])
def test_all_answers_to_a_prompt_stay_on_one_side(sides, recipe):
    assert_apart(*sides(recipe, write_jsonl("a.jsonl", questions(range(60), 4))), least_trained=40)


@pytest.mark.parametrize("recipe", ["pretrain", "sft", "grpo"])
def test_validation_rows_are_known_however_they_are_spelled(sides, recipe):
    spellings = [" Question: {}".format, "{}\n".format, str.upper, lambda text: unicodedata.normalize("NFD", text)]
    val = [row | {"question": spellings[n % 4](row["question"])} for n, row in enumerate(questions(range(8)))]
    trained, _ = sides(recipe, write_jsonl("a.jsonl", questions(range(40))), val_data=write_jsonl("v.jsonl", val))
    assert len(trained & {*map(fact, range(8))}) == 0
    assert len(trained) == 32


def test_a_prompt_is_on_one_side_in_all_sources_of_pairs(sides):
    write_jsonl("a.jsonl", preferences(range(60)))
    write_jsonl("b.jsonl", preferences(range(30, 100), "Never"))
    assert_apart(*sides("dpo", "a.jsonl,b.jsonl"), least_trained=70)
    trained, _ = sides("dpo", "a.jsonl", val_data="b.jsonl")
    assert trained == {*map(fact, range(30))}


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "dpo", "grpo", "finetune_mix"])
def test_a_tasks_rows_leave_the_training_data_and_are_counted(sides, recipe, capsys):
    write_jsonl("d/a.jsonl", (preferences if recipe == "dpo" else questions)(range(60)))
    write_jsonl("quiz.jsonl", questions(range(20)))
    if recipe != "dpo":
        shutil.copy("quiz.jsonl", "d")
    trained, _ = sides(recipe, "d", eval_tasks="quiz.jsonl")
    assert len(trained) > 30
    assert trained.isdisjoint(map(fact, range(20)))
    assert re.search(r"\d+ left out, as they overlap the task quiz", "".join(capsys.readouterr()))


def test_a_page_that_quotes_a_tasks_question_leaves_the_training_data(sides):
    asked = [line.strip() for line in lines(range(1000, 1010))]
    write_jsonl("quiz.jsonl", [{"goal": text, "sol1": "yes", "sol2": "no", "label": 0} for text in asked])
    pages = [
        {"text": f"{line} {asked[n] if n < 10 else ''} {prose(3, 500 + n)}"} for n, line in enumerate(lines(range(60)))
    ]
    trained, _ = sides("cpt", write_jsonl("a.jsonl", pages), eval_tasks="quiz.jsonl")
    assert len(trained) > 40
    assert trained.isdisjoint(map(fact, range(1000, 1010)))


def test_no_stage_validates_on_rows_that_another_trained_on(sides):
    rows = questions(range(700))
    rows[::9] = [row | {"answer": prose(9)} for row in rows[::9]]  # too long for sft.py
    data = write_jsonl("a.jsonl", rows)
    templated = json.dumps([{"path": data, "template": "{question} Well: {answer}"}])
    stages = [
        sides("pretrain", data),
        sides("cpt", data, val_docs=5),
        sides("finetune_mix", templated),
        sides("sft", data, seed=1),
        sides("grpo", data),
        sides("dpo", write_jsonl("b.jsonl", preferences(range(700)))),
    ]
    for trained, _ in stages:
        for _, val in stages:
            assert_apart(trained, val, least_trained=500)


@pytest.mark.parametrize("shape", ["books", "one huge document"])
def test_continued_pretraining_replays_what_pretraining_held_out(sides, shape):
    data = "old.txt" if shape == "books" else write_jsonl("old.jsonl", [{"text": "".join(lines(range(300)))}])
    Path("old.txt").write_text("".join(lines(range(300))), "utf-8")
    Path("new.txt").write_text(prose(200, 9999), "utf-8")
    trained, _ = sides("pretrain", data)
    for mix in ("", "new=1,old=0"):
        _, val = sides("cpt", f"new.txt,{data}", replay_sources="old", mix=mix)
        assert_apart(trained, val, least_trained=250)


@pytest.mark.parametrize("shape", ["books", "crawls"])
def test_a_folders_sources_hold_out_what_pretraining_on_the_folder_did(sides, shape):
    for number, name in enumerate("abcd"):
        own = lines(range(200 * number, 200 * number + 200))
        Path("d", name).mkdir(parents=True)
        if shape == "books":
            Path("d", name, "x.txt").write_text("".join(own), "utf-8")
        else:
            write_jsonl(f"d/{name}/x.jsonl", [{"text": f"{name}. {prose(6, n)}{fact(n)}"} for n in range(100)])
    trained, _ = sides("pretrain", "d")
    assert_apart(trained, sides("cpt", "d" if shape == "books" else "d/c")[1], least_trained=80)


def test_a_short_page_that_was_crawled_many_times_stays_on_one_side(sides):
    def page(n, day):
        return f"{prose(1, n)[:40]} {fact(n)} {fact(-n).upper()} {fact(day).upper()} {prose(4, 99 + n)[:250]}"

    rows = [{"text": page(n, day)} for day in range(12) for n in range(1, 40)]
    assert_apart(*sides("cpt", write_jsonl("a.jsonl", rows)), least_trained=10)


@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_the_lines_of_a_validation_list_and_no_others_leave_the_training_text(sides, recipe):
    Path("a.txt").write_text("".join(f"It is {fact(n)}\n" for n in range(500)), "utf-8")
    Path("v.txt").write_text("".join(f"it is {fact(n)}.\n" for n in range(0, 500, 10)), "utf-8")
    trained, _ = sides(recipe, "a.txt", val_data="v.txt")
    assert trained.isdisjoint(map(fact, range(0, 500, 10)))
    assert len(trained & {*map(fact, range(500))}) > 400  # A few are cut by the end of a row.


@pytest.mark.parametrize("kind", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_the_part_of_validation_text_that_is_a_copy_leaves_the_training_data(sides, recipe, kind):
    Path("a.txt").write_text("".join(lines(range(400))), "utf-8")
    write_jsonl("a.jsonl", [{"text": "".join(lines(range(n, n + 4)))} for n in range(0, 400, 4)])
    Path("v.txt").write_text("\n".join(lines([*range(201, 245), *range(1000, 1056)])), "utf-16", newline="\r\n")
    assert_apart(*sides(recipe, kind, val_data="v.txt"), least_trained=320)


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "grpo"])
@pytest.mark.parametrize("val_data", ["a.jsonl", "copy.jsonl"])
def test_a_whole_overlap_is_refused_unless_it_is_asked_for(sides, recipe, val_data):
    shutil.copy(write_jsonl("a.jsonl", questions(range(8))), "copy.jsonl")
    with pytest.raises(core.UserError, match="--allow_overlap"):
        sides(recipe, "a.jsonl", val_data=val_data)
    trained, val = sides(recipe, "a.jsonl", val_data=val_data, allow_overlap=True)
    assert trained == val == {*map(fact, range(8))}


def test_rows_that_only_share_a_system_prompt_an_opening_or_a_response_are_all_kept(sides):
    def chat(n):
        contents = [prose(1, 1)[:60], "Hi", "Yes?", fact(n), prose(1, 2000 + n // 4)[:50]]
        roles = ["system", "user", "assistant", "user", "assistant"]
        return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]}

    trained, val = sides("finetune_mix", write_jsonl("a.jsonl", map(chat, range(100))), seq_len=128)
    assert not trained & val
    assert 5 <= len(val) <= 15
    assert len(trained | val) == 100


@pytest.mark.parametrize("n_copied", [300, 1000, 3000])
def test_validation_tokens_are_cut_out_of_token_files(n_copied, capsys):
    ids = np.random.default_rng(0).permutation(4000).astype("<u2")
    Path("d").mkdir()
    ids[:3000].tofile("d/train.bin")
    ids[3000 - n_copied : 3500].tofile("d/val.bin")
    if n_copied == 3000:
        with pytest.raises(core.UserError, match="--allow_overlap"):
            prepared("d", **TINY)
        assert prepared("d", allow_overlap=True, **TINY)[1].n_tokens == 3000
        return
    rows = prepared("d", **TINY)[1]
    assert rows._read([0], [0], rows.n_tokens)[0][0].tolist() == ids[: 3000 - n_copied].tolist()
    assert f"{n_copied:,} tokens of d/train.bin are left out" in capsys.readouterr().out


def test_a_budgets_part_of_a_huge_sorted_file_is_a_fair_sample(sides, monkeypatch):
    monkeypatch.setattr(source_module, "_HUGE_BYTES", 1000)
    monkeypatch.setattr("loaders.tokenizing._FIRST_PART_CHARS", 40_000)
    write_jsonl("a.jsonl", [{"text": line} for line in lines(range(3000))])
    first_tenth = {*map(fact, range(300))}
    trained, val = sides("pretrain", "a.jsonl", max_steps=1)
    assert len(trained) < 1000
    assert len(val & first_tenth) < len(val) / 2
    assert len(trained & first_tenth) < len(trained) / 4
