"""The default reward: where the final answer is, and when it is the reference's."""

import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evals import math_checker
from evals.exact_match import final_answer, is_exact_match, reference_answer
from runtime.console import UserError
from tests.helpers import ROOT, read_jsonl, run

# A reference, the texts that give it, and the texts that do not.
MARKS = [
    (
        "She has 9.\n#### 18",
        [
            "So 9 * 2 = 18.\n#### 18\n\nNext: 7\n#### 7", "#### $18 per day", "#### The answer is 18 (dollars)",
            "#### 3 Steps\nSo \\boxed{18 \\text{ m}^2}", "#### 1. Count 5 eggs\n#### Step 2\nShe makes $18.00 a day.",
            r"\boxed{1} was wrong: \boxed{18}", r"\boxed{18}, so \boxed{18}", r"\fbox{18} in 2 steps",
            "<answer> 18 </answer> in 2 steps", "<answer>\nIt is \\boxed{18}, in 2 steps.\n</answer>", "<answer>18",
            "#### (a)\nSo \\boxed{18}",
            "<answer>She has 18 eggs.</answer> 2", "**Final Answer:** 18\r\nThat took 2 steps.",
            "### Answer\n\n18\n\nIn 2 steps.", "The answer is 18 dollars for 2 days.", "The answer is 18, not 17.",
            "The answer is 18 because 9 * 2 is 6 * 3.", "The answer is 9 * 2 = 18.\nIn 2 steps.",
            "The answer is 18, and it took 2 steps.", "The answer is 5. Wait, I slipped: the answer is 18. In 2 steps.",
            "Final Answer: The final answer is $18$. I hope that all 3 steps are right.", '{"answer": "18"}',
            "The answer is 18. We did 2 checks, so the answer is correct.", "The answer is:\n\\[\n18\n\\]",
            "Answer: 16 eggs are laid because hens lay.\nSo 16 + 2 = 18", "Answer:\n1. Take 9.\n2. Double it: 18",
            "so...18", "She has 18!", "It is (18).", "x = 18", "It is 18 liters of H2O", "It holds 18cm³.",
            "That is 10 + 8 or 18.", "1080 minutes or 18 hours", "答案:18。共2步。", "她有18个苹果", "１８", "١٨", "१८",
        ],
        [
            "#### 17\nor rather 18", "It is 18.5", "It falls to −18.", "I use H18O", "", "1/0 " + "9" * 5000,
            r"\boxed{18x}", r"\boxed{18t}", r"\boxed{18!}", "It is $18!$", r"It is \sqrt{18}", "It is √18", "2**18",
            "It is sqrt(18).", "It is the square root of 18.", "It is 18²", "It is 18 squared.", "It is 18π",
            "#### 18 pi", "It is x + 18", "It is 18 million.", "答案是18万", "It is negative 18", r"So \frac{1}{18}",
            "It is 18 and a half.", r"It is \log_2 18", "It is 1800%", r"\boxed{9 \times 2}", "9*2", "#### (9)(2)",
        ],
    ),
    (
        "Paris",
        [
            " paris.", "I think so.\n#### Paris", 'So the answer is "Paris".', "Answer: **Paris**",
            "The answer is Paris. It is large.", "The answer is Paris, because it is large.", r"\boxed{\text{Paris}}",
            "France has had one capital for long.\n\nParis",
        ],
        ["Not Paris", "The answer is Paris, Texas.", "The answer is Pairs", "Rome\nOslo\nParis"],
    ),
]  # fmt: skip
HEDGES = [
    (
        "4",
        ["The answer is 4 or 4.0", r"\boxed{4} or \boxed{\frac{8}{2}}"],
        [
            "The answer is 3 or 4.", "The answer is 4 or 3.", "#### 3 or 4", "#### 4 or 3", "It is 3 or 4.",
            "It is 3 cats or 4 cats.", "The answer is 4 cats or 3 cats.", "The answer is 4, or maybe 3.",
            "The answer is 4 (or 3).", "The answer is 4. Or 3.", "The answer is 4, 5, 6", "The answer is 4 to 6",
            "The answer is 4 and 5.", "The answer is between 3 and 4.", "Answer: 3 or 4", "The answer is 4 or more",
            r"\boxed{3} or \boxed{4}", "\\boxed{3}\n\\boxed{4}", r"$\boxed{4}$, $\boxed{3}$", r"\boxed{3, 4}",
            r"\boxed{\pm 4}", "<answer>3</answer><answer>4</answer>", "<answer>3 or 4</answer>", "Answer: 3\nAnswer: 4",
            "The answer is 3. The answer is 4.", "The answer is not 4.", "It isn't 4", r"It is not \boxed{4}",
            "The answer is less than 4.", r"x \neq 4", "答案是3或4", "答案不是4", r"\boxed{x > 4}",
        ],
    ),
    (
        "(B)",
        [
            "B", "b", "(b)", "B.", "**B**", "(B) 15", "B. 15", "B) 15", "So the answer is (B).", "The answer is B",
            "**Answer: B**", "Answer: **(B)** 15", r"\boxed{\text{(B)}}", r"\boxed{\textbf{(B) } 15}", "#### B",
            "The correct option is B, since (A) is odd.", "The answer is option B.", "The answer is B, not A.",
            "I compared them.\nB", "I pick (B).", "B is the correct answer.", "答案是B。", "答案：（B）", "故选B",
            "(A) is odd.\n(C) is small.\nSo the answer is (B).", "The answer is B. A is odd.", "B. 15\nIt is odd.",
            "Answer: B. Vitamin C",
        ],
        [
            "A", "The answer is A or B.", "The answer is B or A.", "The answer is (B) or (C).", "Answer: B, C",
            "Answer: B/C", "Answer: B and C", "The answer is not (B).", "It is not B.", "(B) is wrong.", "A B C D",
            "(B) 15 (C) 16", "B. 15\nC. 16", "A. 14\nB. 15", "Answer:\nB. 15\nC. 16", "A\nB", "Answer: A\nAnswer: B",
            "The answer is Bern.", "The answer is B. Or C.", "I don't think the answer is B.", "Answer: B or maybe C",
        ],
    ),
    ("A", ["Answer: a"], ["The answer is a prime.", "A cat sat.", "The answer is A cat"]),
    (
        True,
        ["Yes", "true.", "Yes, it is.", "So the answer is yes.", "Answer: Yes, no cat barks.", "是"],
        ["No", "Yes or no", "Yes. No.", "Yes, or no.", "The answer is not true.", "1", "Yesterday"],
    ),
    ("No", ["So the answer is False.", "No, it is not."], ["No one knows", "on"]),
]  # fmt: skip
THOUGHTS = [
    (
        "4",
        ["3?</think>4", "<think>3</think>So <think>5</think>4", "[THINK]3[/THINK]4", r"\boxed{4}<think>\boxed{3}"],
        [
            "4</think>", "<think>3</think><think>#### 4", "<thinking>4</thinking>", "<think><think>4",
            "<reasoning>The answer is 4</reasoning>", "<think><reasoning>3</reasoning><answer>4</answer>",
            "<|begin_of_thought|>4<|end_of_thought|>",
        ],
    ),
]  # fmt: skip
VALUES = [
    ("0.75", [r"So $\boxed{\frac{3}{4}}$ of the 8", "about .75", "75%", "¾", "7.5e-1"], ["75", "0.7", "4"]),
    (r"Hence \boxed{1200}.", [r"\boxed{1{,}200 \text{ miles}}", r"1.2 \times 10^3", "1.2 thousand", "#### 1 200"], []),
    ("3", ["It is 16-3", "The list is 1,2,3", r"\boxed{\sqrt{9}}", "Rs.3", "3km", "**3%**", "3 pm"], ["I use H3O"]),
    ("2.5", [r"\boxed{2\frac{1}{2}}", "It is 2 1/2 cups", "2½"], []),
    ("1/3", ["0.333333"], ["0.33"]),
    ("1024", ["The answer is 2^10.", "2¹⁰"], []),
    (1e-8, ["10^{-8}", "0.00000001"], ["0.0", "0.00000002", r"\boxed{2.0 \times 10^{-8}}"]),
    ("25%", ["25", "25 percent", "0.25", r"\boxed{\frac{1}{4}}"], ["$25", "0.25%"]),
    ("6 million", ["6,000,000", "600万"], ["6", "6 billion"]),
    ("x^2+1", [r"\boxed{1 + x^2}", "So we get $x^2 + 1$.", "The answer is x² + 1."], ["It is 1"]),
    ("n + 2m", [r"\boxed{2m+n}"], [r"\boxed{n+2}"]),
    ("ab + cd", [r"\boxed{cd + ab}"], [r"\boxed{ab + ce}"]),
    ("5", [r"\boxed{\log_2 32}", r"\boxed{\text{Area} = 5}", "#### 5 años"], ["The answer is 5 out of 6"]),
    (r"2\sqrt{3}", ["2√3", "The answer is sqrt(12).", r"\boxed{\sqrt{12} \text{ cm}}"], ["3", "2"]),
    (r"\frac{\pi}{2}", ["The answer is pi/2", "π/2"], ["2"]),
    ("(1, 2]", [r"\boxed{\left(1,2\right]}"], [r"\boxed{[1,2]}"]),
    ("$8$ or $9$", [r"\boxed{9, 8}", r"\boxed{8} or \boxed{9}", "The answer is 8 or 9."], ["8", "9"]),
    ("5 hours", ["5", "5 h", "It takes 5 hrs to get there.", "5小时"], ["5 minutes", "5 min", "5分钟"]),
    ("-3 degrees", ["It falls to -3°.", "-3 °C", r"\boxed{-3^\circ}"], ["-3 radians"]),
    ("20°C", ["20 degrees Celsius"], ["20°F"]),
    ("18 USD", ["$18", r"\boxed{\$18}", "18 dollars a day"], ["18 cents", "€18"]),
    ("5 cm^2", ["5 square centimeters", r"\boxed{5\,\mathrm{cm}^2}"], ["5 cm", "5 m²"]),
    ("60 km/h", ["60 kilometers per hour"], ["60 mph", "60 km/s"]),
    ("9 (apples)", ["9 red apples", "She has 9 left."], ["9 pears"]),
    (r"\text{4:30 p.m.}", ["4:30PM", "We land at 16:30.", "The answer is 4:30 p.m."], ["4:30 am", "30", "2:15 pm"]),
    ("10 pm", ["10:00 p.m.", "22:00"], ["10 am"]),
    ("Apollo 11 landed in 1969", ["Apollo 11 landed in 1969."], ["1969", "11", "Gemini 11 landed in 1969"]),
    ("3 March", ["Answer: 3 march"], ["3", "3 July"]),
    ("01/02/2020", ["So the answer is 1/2/2020."], ["02/04/2020", "2020"]),
    ("2020-01-02", ["Answer: 2020-01-02"], ["2020-02-01", "2017"]),
    ("] ) >", ["So the answer is ] ) >.", "])>"], ["So the answer is ] ).", "So the answer is ) ] >."]),
    ("ant since zoo", ["So the answer is ant since zoo.", "Answer: ant, since, zoo"], ["Answer: ant zoo since"]),
    ("valid", ["So the answer is valid."], ["So the answer is invalid.", "The answer is valid or invalid."]),
    ("St. Louis", ["The answer is St. Louis. It has an arch.", "St Louis"], ["St"]),
    ("北京", ["答案是北京。"], ["答案是南京。", "答案是北京或南京"]),
    (["Bern", "Berne", 7], ["Berne", "It is 7."], ["Basel", "Answer: Bern or Basel"]),
    (np.array([2.0, 3.5]), ["2", "7/2"], ["3"]),
    ("", [], ["", "0"]),
    (None, [], ["None"]),
]  # fmt: skip


@pytest.mark.parametrize(("reference", "right", "wrong"), MARKS + HEDGES + THOUGHTS + VALUES)
def test_right_answers_are_paid_and_no_others(reference, right, wrong):
    unpaid = [text for text in right if not is_exact_match(text, reference)]
    paid = [text for text in wrong if is_exact_match(text, reference)]
    assert (unpaid, paid) == ([], [])


@pytest.mark.parametrize("name", ["part_of_an_answer", "spellings", "stated_answers", "thoughts"])
def test_the_reported_cases(name):
    rows = read_jsonl(ROOT / f"tests/cases/answers/{name}.jsonl")
    assert [is_exact_match(row["model_text"], row["answer"]) for row in rows] == [row["want"] for row in rows]


def test_a_cut_completion_has_only_a_marked_answer():
    for text in ("#### 4", r"\boxed{4} and 5", "<answer>4</answer> and", "The answer is 4. To check, 2 +"):
        assert is_exact_match(text, "4", is_cut=True)
    for text in ("4", "So 2 + 2 = 4", r"The answer is \boxed{4", "<answer>4", "Answer: 2 + 2 = 4 eggs and"):
        assert final_answer(text, "4", is_cut=True) is None


def test_what_is_compared_can_be_shown():
    assert reference_answer("Half of 48 is 24.\n#### 72") == "72"
    assert reference_answer("Add 2 and 3. The answer is: 5") == "5"
    assert reference_answer(r"So $\boxed{\dfrac{1}{2}}$.") == r"\frac{1}{2}"
    assert reference_answer("The share is therefore 50.") == "The share is therefore 50"
    assert final_answer("<think>3</think>It takes 5 hours.", "4") == "5 hours"
    assert final_answer("It is 7.", ["Bern", "7"]) == "7"


PIECES = [*"#{}()0129,./-$ \nab", "####", r"\boxed{", "<answer>", "</answer>", "Answer:", " or ", "<think>", "²"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.integers(-(10**12), 10**12))
def test_a_marked_number_is_found_after_any_text_and_no_text_fails(noise, number):
    assert is_exact_match(noise.replace("#", "") + f"</think>\n#### {number:,}", number)
    assert not is_exact_match(f"<think>{noise}\n#### {number}", number)
    assert is_exact_match(noise, noise) in (True, False)


@pytest.mark.parametrize(
    "piece", ["{", r"\boxed{", "<answer>", "####", "answer: ", "1,", "9", "$", " ", "(A) ", "1 a "]
)
def test_a_long_text_takes_little_time(piece):
    started = time.process_time()
    for reference in ("7", "B", "Paris"):
        assert not is_exact_match(piece * (100_000 // len(piece)), reference)
    assert time.process_time() - started < 3


def test_an_endless_calculation_is_ended_in_any_thread_and_in_silence(monkeypatch, capfd):
    monkeypatch.setattr(math_checker, "MAX_SECONDS", 0.5)
    texts = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{49}}", r"\boxed{10^{10^{10}}}", r"\boxed{7^1}"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_exact_match, texts, "7777")) == [False, True, False, True]
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_get_their_own_answers():
    assert is_exact_match("2^3", 8)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        scores = pool.starmap(is_exact_match, [(f"3^{power}", 81) for power in range(8)])
    assert scores == [power == 4 for power in range(8)]
    assert is_exact_match("2^4", 16)


def test_it_needs_no_torch_and_plain_answers_need_no_math_verify():
    script = """
import sys
from evals import exact_match, math_checker
assert exact_match.is_exact_match("#### 1,000 eggs", "1000") and not exact_match.is_exact_match("5", "6")
assert not math_checker._checkers
assert exact_match.is_exact_match("2^5", "32")
print(*{"torch", "core", "sympy"} & set(sys.modules))
"""
    assert run([sys.executable, "-c", script], cwd=ROOT).stdout.strip() == ""


def test_a_missing_math_verify_is_named(monkeypatch, tmp_path):
    Path(tmp_path, "math_verify.py").write_text("raise ModuleNotFoundError(name='math_verify')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(math_checker, "_checkers", {})
    with pytest.raises(UserError, match="pip install math-verify"):
        is_exact_match("2^6", "64")


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"The answer is $\boxed{5}$ hours.", "5 hours", "5 minutes"),
        (r"It is \boxed{5} million.", "5 million", "5"),
        (r"\boxed{5} or 6", None, "5"),
        (r"6 or \boxed{5}", None, "5"),
        ("<answer>5</answer> or 6", None, "5"),
        (r"\boxed{0.25} or 25%", "0.25", "26"),
        ("The answer is at least 5.", None, "5"),
        ("The answer is minus 3.", None, "3"),
        ("The answer is 12 (3 x 4).", "12", "4"),
        ("Answer: 12 apples (3 bags of 4)", "12", "4"),
        ('{"answer": 12, "steps": 3}', "12", "3"),
        ("The answer is Oslo, the capital of Norway.", "Oslo", "Norway"),
        ("#### $5 loss", "$5", "$5 profit"),
        (r"<|channel>thought \boxed{4}<channel|>It is 5.", "5", "4"),
        (r"<|channel|>analysis \boxed{4}assistant<|channel|>final5", "5", "4"),
        (r"<|START_THINKING|>\boxed{4}<|END_THINKING|>5", "5", "4"),
        ([{"role": "tool", "content": "4"}, {"role": "assistant", "content": "5"}], "5", "4"),
    ],
)
def test_what_stands_around_an_answer_counts(text, right, wrong):
    assert (is_exact_match(text, right), is_exact_match(text, wrong)) == (right is not None, False)
