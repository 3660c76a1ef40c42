"""The default reward: where the final answer is, and when it is the reference's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals.exact_match import is_exact_match


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        ("So 9 * 2 = 18.\n#### 18\n\nNext: 7\n#### 7", "She has 9.\n#### 18", True),
        ("#### 17\nor rather 18", "#### 18", False),
        ("#### 1. Count 5 eggs\n#### Step 2\nShe makes $1,018.00 a day.", "#### 1018", True),
        ("#### $18 per day", "18", True),
        (r"So $\boxed{\frac{3}{4}}$ of the 8", "0.75", True),
        (r"\boxed{1} was wrong: \boxed{1{,}200 \text{ miles}}", r"Hence \boxed{1200}.", True),
        (r"\boxed{x^2 + 1}", "x^2+1", True),
        ("It is 1", "x^2+1", False),
        (r"\boxed{2x}", "2", False),
        ("It is 16-3", "3", True),
        ("It falls to −3.", "3", False),
        ("It falls to -3°.", "-3 degrees", True),
        ("The list is 1,2,3", "3", True),
        ("**50%**", "The share is therefore 50.", True),
        ("5km", "5", True),
        ("It is 18.5", "18", False),
        ("I use H2O", "2", False),
        (" paris.", "Paris", True),
        ("Not Paris", "Paris", False),
        ("I think so.\n#### Paris", "Paris", True),
        ("Gemini 11", "Apollo 11", False),
        ("3 July", "3 March", False),
        ("10 am", "10 pm", False),
        (r"\boxed{2\frac{1}{2}}", "2.5", True),
        ("#### The answer is 18 (dollars)", "18 USD", True),
        ("#### 3 Steps\nSo \\boxed{18 \\text{ m}^2}", "18", True),
        ("Rs.500", "500", True),
        ("so...18", "18", True),
        ("about .5", "1/2", True),
        ("", "0", False),
        ("1/0 " + "9" * 5000, "9", False),
    ],
)
def test_the_final_answer_is_found(text, reference, is_right):
    assert is_exact_match(text, reference) == is_right


@given(st.text("#\\boxed{}0123456789,./-$ \nab"), st.integers(-(10**12), 10**12))
def test_a_marked_number_is_found_after_any_text_and_no_text_fails(noise, number):
    assert is_exact_match(noise.replace("#", "") + f"\n#### {number:,}", str(number))
    assert is_exact_match(noise, noise) in (True, False)
