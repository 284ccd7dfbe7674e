"""`normalize: math`. The expected values are arithmetic."""

import json
import random
from fractions import Fraction

import pytest

from genexp.metrics.maths import read_expression


def same(prediction, reference):
    return read_expression(prediction).equals(read_expression(reference))


@pytest.mark.parametrize(
    ("text", "value", "other"),
    [
        ("18 dollars", "18", "8"),
        ("18 eggs.", "18", "8"),
        ("18 kg", "18", "8"),
        ("It is 18", "18", "8"),
        ("$18 a day", "18", "8"),
        (r"\$1,800 dollars", "1800", "800"),
        ("**18** apples", "18", "8"),
        ("- Total: 18 apples", "18", "8"),
        ("18 рублей", "18", "8"),
        ("答案是18元", "18", "8"),
        ("-3 degrees", "-3", "3"),
        ("1/2 cup", "0.5", "2"),
        ("x = 5 apples", "5", "1"),
        ("60 miles/hour", "60", "6"),
        ("18 dollars (approx)", "18", "8"),
        (r"3\pi \text{ square feet}", r"3\pi", "3"),
        (r"3\pi square feet", r"3\pi", "3"),
        (r"$3\pi$ square feet", r"3\pi", "3"),
        (r"2\sqrt{3} \mbox{ inches per second}", r"\sqrt{12}", "2"),
        (r"After 2 steps the area is 3\pi.", r"3\pi", "3"),
        (r"The answer is \frac{\pi}{2}", r"\pi/2", "2"),
        ("The answer is 2x + 1.", "1 + 2x", "1"),
        ("The answer is **2x + 1**", "1 + 2x", "1"),
        ("2 + abc + 1", "abc + 3", "1"),
        (r"2 \sin x", r"\sin(x) \cdot 2", "2"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}", "2"),
        (r"\text{Evelyn}", "Evelyn", "Carla"),
        ("x = 1 or x = 2", "x = 2, x = 1", "2"),
        ("No solution", "no solution", "0"),
        ("18,000/year", "18000", "18"),
        (r"\boxed{18 dollars}", "18", "8"),
        ("3 pi square feet", r"3\pi", "3"),
    ],
)
def test_words_around_an_answer_neither_hide_it_nor_cut_it_short(text, value, other):
    assert same(text, rf"\boxed{{{value}}}" if value != text else value)
    assert same(value, text)
    assert not same(text, other)
    assert not same(rf"\boxed{{{other}}}", text)


def test_e_notation_is_a_power_of_ten_at_any_size():
    generator = random.Random(0)
    for exponent in (-34, -19, -9, -7, -3, 0, 2, 8, 23, 33):
        mantissa = generator.randint(101, 998) / 100
        written = generator.choice(["{}e{}", "{}E{}", "{}e{:+03d}"]).format(mantissa, exponent)
        around = generator.choice(["{}", r"\boxed{{{}}}", "It is {} joules.", "So ${}$."]).format(written)
        fraction = Fraction(written)
        assert same(around, rf"{mantissa} \times 10^{{{exponent}}}"), around
        assert same(rf"\frac{{{fraction.numerator}}}{{{fraction.denominator}}}", around), around
        assert not same(f"{mantissa + 0.01:.2f}e{exponent}", around), around
        assert not same(f"{mantissa}e{exponent - 1}", around), around


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        (r"\boxed{1.5e99}", "4.5e33", False),
        ("2e3", "3e2", False),
        ("2.5%", "2.5e-2", True),
        ("1e-5", "0.00001", True),
        ("1/2e3", "0.0005", True),
        ("0.0000001", "0.0000002", False),
        (r"2 \times 10^{-20}", r"3 \times 10^{-20}", False),
        ("x = 1e-9", "2e-9", False),
        ("2e-1", "2e - 1", True),
        ("2e^3", r"e^3 \cdot 2", True),
        ("0.333333", "1/3", True),
    ],
)
def test_small_and_large_numbers(prediction, reference, expected):
    assert same(prediction, reference) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"The sum is \boxed{12}. No, I forgot the 2, so it is \boxed{14}.", "14"),
        (r"\boxed{12}, no: \boxed{14}", "14"),
        (r"$\boxed{12}$. Or rather $\boxed{14}$", "14"),
        (r"\[ \boxed{12} \text{ is wrong, } \boxed{14} \]", "14"),
        (r"The final answer is $\boxed{12}$. I hope it is right. Wait: \boxed{14}", "14"),
        (r"\boxed{12}. Wait, the final answer is 14.", "14"),
        (r"\boxed{12}, and then \boxed{\frac{28}{2}}. It goes in \boxed{}.", "14"),
        (r"\boxed{14}, or is it \boxed{1", "14"),
        (r"\boxed{14} \boxed{14}", "14"),
        (r"\boxed{12} and \boxed{14}", "14, 12"),
        (r"$x = \boxed{12}$ or $x = \boxed{14}$", "12, 14"),
        (r"First \boxed{3}. So the roots are $\boxed{12}$, $\boxed{14}$.", "12, 14"),
        (r"\boxed{\{12, 14\}}", r"\{14, 12\}"),
    ],
)
def test_the_last_box_counts_with_those_listed_beside_it(text, value):
    assert same(text, value)
    assert not same(text, "12")
    assert same(text, "12, 14") == (value != "14")


@pytest.mark.reference
def test_gsm8k_solutions_are_read_as_by_math_verify(reference_data):
    from math_verify import parse, verify

    lost = []
    for line in (reference_data / "gsm8k/test.jsonl").read_text().splitlines()[:400]:
        solution, _, answer = json.loads(line)["answer"].partition("\n#### ")
        last_sentence = solution.rpartition(">>")[2]
        if verify(parse(answer), parse(last_sentence)) and not same(last_sentence, answer):
            lost.append(last_sentence)
    assert not lost
