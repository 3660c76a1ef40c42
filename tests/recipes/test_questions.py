"""A model is asked the whole question, and is given an answer that it can write, in every recipe."""

import importlib
import json
import random
import re
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import grpo
from loaders.encode.examples import Reading
from loaders.prompts import prompt_of, read_prompts, require_answer
from loaders.read.readers import ReadOptions, Record
from loaders.read.report import Report
from loaders.read.samples import Sample
from loaders.read.source import Source
from loaders.read.values import BadRow
from tests.formats.test_stored_runs import restore
from tests.helpers import CPU, ROOT, evaluated, read_jsonl, sampled, write_jsonl
from tests.loaders.helpers import cached, rows_in, user
from tests.recipes.test_held_out import fact, sides  # noqa: F401

CASES = ROOT / "tests/cases"
LISTED = "Q?\nA. cat\nB. dog\nC. eel\nD. fox"
ANIMALS = ["cat", "dog", "eel", "fox"]
LABELLED = [{"label": label, "text": text} for label, text in zip("ABCD", ANIMALS, strict=True)]


def prompts_in(path, report=None, **reading):
    return list(read_prompts(Source(str(path)), Reading(**reading), Path("cache"), report or Report()))


def assert_read(path, asked, accepted, **reading):
    """As a prompt with its answers, and as an example in instruction tuning and in a mix."""
    prompt = prompts_in(path, **reading)[0]
    assert (prompt.messages[-1]["content"], prompt.accepted) == (asked, accepted)
    for conversations_only in (True, False):
        row = rows_in(path, conversations_only=conversations_only, **reading)[0]
        assert row == f"user:{asked}|assistant:[{accepted[0]}]|"


def columns_of(names):
    return dict(zip(names, ANIMALS, strict=True))


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ANIMALS, "answer": 1},
        {"options": ANIMALS, "answer": "B", "answer_index": 1},
        {"options": json.dumps(ANIMALS), "label": "1"},
        {"choices": {"text": ANIMALS, "label": list("1234")}, "answerKey": "2"},
        {"question": {"stem": "Q?", "choices": LABELLED}, "answerKey": "B"},
        {"options": columns_of("ABCD"), "answer_idx": "B"},
        {"options": [f"{a}){b}" for a, b in columns_of("ABCD").items()], "correct": "B"},
        {"options": "a ) cat , b ) dog , c ) eel , d ) fox", "correct": "b"},
        columns_of("ABCD") | {"E": "", "Answer": "B"},
        columns_of(["option1", "option2", "option3", "option4"]) | {"answer": "2"},
        columns_of(["opa", "opb", "opc", "opd"]) | {"cop": "B"},
    ],
)  # fmt: skip
def test_options_in_each_shape_follow_the_question_with_letters(row):
    assert_read(write_jsonl("a.jsonl", [{"question": "Q?"} | row]), LISTED, ("B", "dog"))


@pytest.mark.parametrize(
    ("row", "asked", "accepted"),
    [
        ({"passage": "P.", "question": "Q?", "answer": False}, "P.\n\nQ?", ("False",)),
        ({"passage": "P.", "question": "Q?", "label": 0}, "P.\n\nQ?", ("no",)),
        ({"Body": "P.", "Question": "Q?", "Equation": "1 + 1", "Answer": 2}, "P.\n\nQ?", ("2",)),
        ({"article": "P.", "question": "Q?", "options": ANIMALS, "answer": "dog"}, f"P.\n\n{LISTED}", ("dog", "B")),
        ({"story": ["P.", "R."], "question": "Q?", "answer": "A"}, "P.\nR.\n\nQ?", ("A",)),
        ({"context": "P.", "question": "Q?", "answers": {"text": ["x", "y", "x"]}}, "Q?\n\nP.", ("x", "y")),
        ({"question": "Q?", "answer": {"aliases": ["y", "x"], "value": "x"}}, "Q?", ("x", "y")),
        ({"question": "Q?", "answer": ["x", "y"]}, "Q?", ("x", "y")),
        ({"question": "Q?", "answer": '["x", "y"]'}, "Q?", ('["x", "y"]',)),
        ({"question": "Q?", "a": 1, "b": 2, "c": 3, "d": 0, "answer": 6}, "Q?", ("6",)),
        ({"question": "Q?", "options": {"temperature": 1, "top_k": 2}, "answer": 1}, "Q?", ("1",)),
        ({"question": "Q?", "options": ANIMALS, "answer": "It barks, so B."}, LISTED, ("It barks, so B.",)),
        ({"question": "Q?", "options": ["B", "A", "A"], "answer": 0}, "Q?\nA. B\nB. A\nC. A", ("A",)),
        ({"question": "Is 3 or 5 odd?", "options": ["3", "5"], "answer": 1}, "Is 3 or 5 odd?\nA. 3\nB. 5", ("B", "5")),
        (
            {"question": "Al\nmet Bo.\nWho?", "options": ["Al", "Bo"], "answer": 0},
            "Al\nmet Bo.\nWho?\nA. Al\nB. Bo",
            ("A", "Al"),
        ),
        # Nothing is said twice, and the answer suits the prompt's own list.
        ({"prompt": "Read:  P.\nQ?", "passage": "P.", "context": "P.", "response": "A"}, "Read:  P.\nQ?", ("A",)),
        ({"question": LISTED, "choices": ANIMALS, "answer": 1}, LISTED, ("B", "dog")),
        ({"prompt": "A cat or a dog?", "choices": ["dog", "cat"], "label": 1}, "A cat or a dog?", ("cat",)),
        ({"prompt": "1. cat 2. dog", "choices": ["cat", "dog"], "label": 1}, "1. cat 2. dog", ("1",)),
    ],
)
def test_the_question_and_its_accepted_answers(row, asked, accepted):
    assert_read(write_jsonl("a.jsonl", [row]), asked, accepted)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q?", "story": "What is asked for"},
        {"prompt": [user("Q?")], "passage": "To be found with a tool", "answer": "A"},
        {"question": "Q?", "answer": "A", "text": "Question: Q? Answer: A"},
        {"question": "Q?", "answer": "A", "content": "It is A.", "reasoning_content": "Hm"},
        {"question": "Q?", "answer": "The story", "story": "The story"},
    ],
)
def test_what_may_give_the_answer_away_is_left_out_and_named(row):
    (prompt,) = prompts_in(write_jsonl("a.jsonl", [row]), report := Report())
    assert prompt.messages[0]["content"] == "Q?"
    assert re.search("(NOT put into the prompt.*|unread columns): (story|passage|text|content)", report.lines()[0])


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("way", ["from 0", "from 1", "text"])
def test_a_whole_file_decides_what_a_number_names_whichever_rows_are_read(way, as_text):
    rows, right = [], []
    for number in range(40):
        options = random.Random(number).sample("12345", 4)
        label = {"from 0": number % 4, "from 1": number % 4 + 1, "text": int(options[number % 4])}[way]
        rows.append({"question": "Q?", "options": options, "answer": str(label) if as_text else label})
        right.append({"ABCD"[number % 4], options[number % 4]})
    source = Source(str(write_jsonl("a.jsonl", rows)))
    assert [set(prompt.accepted) for prompt in prompts_in("a.jsonl")] == right
    some = list(source.records(Path("cache"), ReadOptions(sample=Sample(0, 0.1)), interleaved=False))
    assert 0 < len(some) < 10
    for record in some:
        assert set(prompt_of(record, source, Reading(), Report()).accepted) == right[int(record.place[5:]) - 1]


@pytest.mark.parametrize(
    ("row", "message", "fix"),
    [
        ({"options": ["2", "1", "3"], "answer": "2"}, r"ambiguous.*'\(A\)'", {"answer": "(A)"}),
        ({"options": [2, 1, 3], "answer": 2}, "ambiguous", {"answer": "(A)"}),
        ({"opa": "x", "opb": "y", "cop": 1}, "ambiguous", {"cop": "(A)"}),
        ({"options": ANIMALS, "answer": 7}, "none of the 4 choices", {"answer": 0}),
        ({"options": ANIMALS, "answer": ["A", "C"]}, "several options", {"answer": "A, C"}),
        ({"options": "cat or dog", "answer": 0}, "as a JSON list", {"options": '["cat", "dog"]'}),
        ({"answer": [3, 1, 2]}, "store it as text", {"answer": "[3, 1, 2]"}),
    ],
)
def test_an_answer_that_cannot_be_told_is_refused_and_the_remedy_works(row, message, fix):
    write_jsonl("a.jsonl", [{"question": "Q?"} | row])
    with pytest.raises((BadRow, core.UserError), match=message):
        require_answer(prompts_in("a.jsonl")[0], has_own_reward=False)
    with pytest.raises(core.UserError, match=message):
        rows_in("a.jsonl")
    assert prompts_in(write_jsonl("b.jsonl", [{"question": "Q?"} | row | fix]))[0].answer
    assert rows_in("b.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "wrapped.jsonl"])
def test_dotted_names_lead_into_nested_values_and_refusals_offer_them(name):
    row = {"Task": {"Ask": "Q?"}, "meta": {"gold": {"spellings": ["x", "y"]}}}
    prefix = "qa." * (name == "wrapped.jsonl")
    if name == "a.csv":
        pandas.DataFrame([{key: json.dumps(value) for key, value in row.items()}]).to_csv(name, index=False)
    elif name == "a.parquet":
        pandas.DataFrame([row]).to_parquet(name)
    else:
        write_jsonl(name, [{"qa": row} if prefix else row])
    for read in (prompts_in, rows_in):
        with pytest.raises(core.UserError, match=r"task\.Ask.*meta\.gold\.spellings.*--prompt_field"):
            read(name)
    assert_read(name, "Q?", ("x", "y"), prompt_field=f"{prefix}task.Ask", response_field=f"{prefix}meta.gold.spellings")
    assert_read(name, "Q?", ("y",), prompt_field="task.ask", response_field="meta.gold.spellings.1")
    assert (
        "unread columns" not in cached(name, prompt_field="task.ask", response_field="meta.gold.spellings").report.names
    )


def test_lists_that_pandas_has_written_into_a_csv():
    datasets.Dataset.from_list([{"question": "Q?", "choices": ANIMALS, "answer": 1}]).to_csv("a.csv")
    assert_read("a.csv", LISTED, ("B", "dog"))
    datasets.Dataset.from_list([{"question": "Q?", "answer": ["it's", "y"]}]).to_csv("b.csv")
    assert prompts_in("b.csv")[0].accepted == ("it's", "y")


scalars = st.sampled_from([None, "", "A", "b", "1", 0, 2, -1, 1.5, True, "cat", "a) x b) y", "['x' 'y']"])
keys = st.sampled_from(["text", "label", "value", "title", "A", "B", "stem", "choices", "ground_truth"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
names = "question choices options answer answers label passage context a b c d reward_model".split()


@given(st.dictionaries(st.sampled_from(names), values))
def test_any_row_is_read_or_refused_and_tuning_asks_what_sampling_does(row):
    record = Record.of("a.jsonl", "line 1", {"question": "Q?"} | row)
    try:
        prompt = prompt_of(record, Source(""), Reading(), Report())
        example = Reading(conversations_only=True).example(record, Source(""), Report())
    except Exception as error:
        assert type(error).__name__ in ("BadRow", "EmptyRow", "UserError")
    else:
        assert example.messages[0]["content"] == prompt.messages[0]["content"]


@pytest.mark.parametrize("recipe", ["grpo", "sft", "finetune_mix"])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("passage_bool.jsonl", r"metres tall\.\s+is tower \d+ taller.*\[\[ ?(True|False)"),
        ("options_answer.jsonl", r"plus \d\?\sA\. \d+\sB\. \d+\sC\. \d+\sD\. \d+.*\[\[ ?[A-D]\b"),
    ],
)
def test_each_recipes_plan_shows_the_whole_question(base, capsys, recipe, name, shown):
    flags = {"grpo": {"max_new_tokens": 4}, "sft": {}, "finetune_mix": {"train_on_prompt": False}}[recipe]
    importlib.import_module(recipe).main(base=base, data=str(CASES / name), dry_run=True, **CPU | flags)
    printed = capsys.readouterr()
    assert re.search(shown, printed.out.replace("\n  | ", "\n"), re.S)
    assert re.search("30 have their .* put (before|after) the question", printed.out + printed.err)


def test_verls_rows_have_their_answer_and_sft_says_how_to_take_it():
    path = CASES / "verl.parquet"
    assert prompts_in(path)[0].accepted == ("15",)
    with pytest.raises(core.UserError, match=r"--response_field=reward_model\.ground_truth"):
        rows_in(path)
    assert rows_in(path, response_field="reward_model.ground_truth")[0].endswith("number.|assistant:[15]|")


@pytest.mark.parametrize(("passage", "question"), [("content", "question"), ("passage", "prompt")])
def test_sampling_and_written_answers_get_the_whole_question(base, capsys, passage, question):
    data = str(write_jsonl("a.jsonl", [{passage: "P.", question: "Q?", "choices": ANIMALS, "answer": 1}]))
    assert sampled(capsys, ckpt=base, prompts=data, max_new_tokens=1)[0]["prompt"] == f"P.\n\n{LISTED}"
    evaluated(capsys, ckpt=base, data=data, generate=True, max_new_tokens=1, answers="got")
    (line,) = read_jsonl("got")
    assert line["prompt"] == f"P.\n\n{LISTED}"
    assert "text" in line


def generic(numbers, kind):
    """Rows that share one question."""
    own = {"passage": lambda n: f"See {fact(n)}.", "choices": lambda n: [fact(n), "cat", "dog"]}[kind]
    return [
        {"question": "Which of the following is most likely to be true?", kind: own(n), "answer": 0} for n in numbers
    ]


@pytest.mark.parametrize("kind", ["passage", "choices"])
def test_rows_with_one_generic_question_are_held_out_alike_and_a_task_takes_only_its_own(sides, kind):  # noqa: F811
    others = [{"question": f"Is it {n}?", "answer": "no"} for n in range(300)]
    data = str(write_jsonl("a.jsonl", generic(range(80), kind) + others))
    task = str(write_jsonl("task.jsonl", generic([*range(10), 900], kind)))
    in_task = set(map(fact, range(10)))
    flags = {"grpo": {"max_new_tokens": 4}, "sft": {}, "finetune_mix": {}}
    (trained, held), *rest = [sides(recipe, data, eval_tasks=task, **own) for recipe, own in flags.items()]
    assert held
    assert [tuple(pair) for pair in rest] == [(trained, held)] * 2
    assert trained == set(map(fact, range(80))) - held - in_task


def test_a_question_stays_out_of_training_without_its_options_or_with_them_in_another_order(sides):  # noqa: F811
    def rows(numbers, **columns):
        return [{"question": f"{fact(n)}?", "answer": "cat"} | columns for n in numbers]

    task = str(write_jsonl("task.jsonl", rows(range(20), choices=ANIMALS)))
    data = str(write_jsonl("a.jsonl", rows(range(10)) + rows(range(10, 60), options=ANIMALS[::-1])))
    trained, held = sides("sft", data, eval_tasks=task)
    assert trained == set(map(fact, range(20, 60))) - held


@pytest.mark.parametrize(("run", "name"), [("fc95afd/sft", "pairs.jsonl"), ("fc95afd/grpo", "questions.jsonl")])
def test_a_stored_run_that_left_its_passages_unread_resumes_and_says_so(capsys, run, name):
    recipe, _ = restore(run)
    write_jsonl(name, [row | {"passage": "a mat"} for row in read_jsonl(name)])
    importlib.import_module(recipe).main(out="out", device="cpu")
    assert re.search("changed   the rows that follow.*resuming at step 5", capsys.readouterr().out, re.S)


@pytest.mark.parametrize("options", ["answers", "candidates"])
def test_a_list_beside_a_label_holds_options_of_which_one_is_right(base, capsys, options):
    rows = [{"question": f"Cat {n}?", options: ["blue", "red", "old"], "label": n % 3} for n in range(30)]
    grpo.main(base=base, data=write_jsonl("q.jsonl", rows), dry_run=True, max_new_tokens=4, **CPU)
    printed = capsys.readouterr().out
    assert "| C. old" in printed and printed.rpartition("| C. old")[2].count("[[") == 2
