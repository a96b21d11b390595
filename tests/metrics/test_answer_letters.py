"""The option that an answer means, over the ways in which models state and deny one."""

import re

import pytest

from nbkit import metrics

SWAPS = {"A": "B", "B": "A", "b": "a", "Ｂ": "Ａ"}
MEAN_B = [
    # Stated
    "The answer is B.",
    "Answer: B",
    "ANSWER: B",
    "**Answer:** B",
    "**Answer: B. Paris**",
    "answer: b",
    "The answer is b.",
    "The answer is (b) Paris",
    "The answer is: B) Paris",
    "The answer is **(B)**, as A is in Italy.",
    "The answer is option B, since A lies in Italy.",
    "The correct answer is:\n\nB. Paris\n\nA is in Italy.",
    "### Final Answer\n**B**\n\nA was close.",
    "A or C? The best answer is B",
    "Between A and B, the answer is clearly B.",
    "Between A and B, the answer here would most likely be B.",
    "Of A and B, the answer to this question is B.",
    "Of A and B, the answer, therefore, is B.",
    "Of A and B, the most appropriate choice is B.",
    "Of A and B, my choice is B.",
    "A looks fine. Answer B.",
    "A looks fine. Answer - B",
    "Point A is 3 m from C. The final answer is $\\boxed{B}$.",
    "From A we get \\(\\boxed{\\textbf{(B)}\\ 12}\\)",
    "Compare A and C. <answer>B</answer>",
    '{"reasoning": "A is too small", "answer": "B"}',
    '{"final_answer": "B", "runner_up": "C"}',
    "Answer: B\r\nExplanation: A is in Italy.",
    "The answer is B\nA is in Italy",
    "The answer is B, I think.",
    "Answer: B\n\nQuestion: Which is a mammal?\nAnswer: C",
    "答案是B。",
    "A不对，答案：Ｂ",
    "Die richtige Antwort ist B, nicht A.",
    "La respuesta correcta es la B, no la A.",
    "Réponse : B",
    # Picked
    "B is correct.",
    "A is tempting, but B is the right answer.",
    "Option B is the best choice, while option C is a city in Norway.",
    "Option B (Paris) is correct. Option A (Rome) is in Italy.",
    "A is in Italy. I choose B.",
    "A is in Italy, so I'd go with (B).",
    "A is in Italy and C in Norway. That leaves B.",
    "A is in Italy. It must be B.",
    "A is in Italy. Therefore, B.",
    "A. Rome - incorrect\nB. Paris - correct\nC. Oslo - incorrect",
    "- A) Rome ❌\n- B) Paris ✅\n- C) Oslo ❌",
    # Labelled
    "b. Paris",
    "b) Paris",
    "[B]",
    "Option B",
    "option b",
    "Option B: Paris",
    "B. False",
    "B) Incorrect",
    "B. Not enough information",
    "B. Both A and C",
    "B. It does not dissolve",
    "B. Paris\n\nExplanation:\nA. Rome is in Italy.\nC. Oslo is in Norway.",
    "B because it lies on the Seine",
    "B, as vitamin C dissolves at 25 °C",
    # With others denied
    "The answer is B. Answer A is wrong.",
    "The answer is B. The answer is not A.",
    "The answer is B, not A.",
    "The answer is B, A is wrong.",
    "The answer is B and A is wrong.",
    "The answer is B. The wrong answer is A.",
    "The answer is B. Incorrect answer: A",
    "The answer is B. If the answer were A, it would be in Italy.",
    "The answer is B. If the answer is A, it is in Italy.",
    "The answer is B. You might think the answer is A.",
    "The answer is B. I don't think the answer is A.",
    "The answer is B. A common wrong answer is C.",
    "The answer is B. Answer A describes Italy.",
    "Verdict: (B). Ruled out: (A), (C).",
    "Correct: B. Incorrect: A, C, D.",
    "B, not A",
    "Not A, but B.",
    "Not A. B.",
    "It isn't A; it's B.",
    "It can't be A or C, so B.",
    "Neither A nor C; B.",
    "B rather than A",
    "B instead of C",
    "B is better than A.",
    "A, C and D are wrong. B remains.",
    "Options A, C, and D are all incorrect, which points to B.",
    "A is incorrect. B is correct. C is incorrect.",
    "A doesn't fit, B does.",
    "We can eliminate A and C, and keep B.",
    "Is it A? No. B.",
    "A can be ruled out; B holds.",
    "Why not A? It is in Italy. B is in France.",
    "Although A seems correct, B is the best answer.",
    "Correct answer: B. Your answer: A.",
    "The answer is B. Some would answer A.",
    "Answer: B\nSolution: A = 3, so it holds.",
    # On second thought
    "<think>Maybe the answer is A</think>B",
    "The answer is A. Wait, that is in Italy. It's B.",
    "A\n\nActually, the answer is B.",
    "Answer: A. Sorry, A is wrong, and B lies in France.",
    "The answer is B. Wait, let me check C. C is wrong.",
    "The answer is B. Rome is actually in Italy, so A is incorrect.",
]
IN_ORDER = [
    "A: incorrect\nB: correct\nC: incorrect",
    "A. Rome\nB. Paris (correct)\nC. Oslo",
    "A) Rome is in Italy\nB) Paris is in France\n\nTherefore, the capital is B) Paris.",
    "Solution:\nA. Rome is in Italy.\nB. Paris is in France.\nHence B.",
    "Answer:\nA. Rome is in Italy.\nB. Paris is in France.\nThis corresponds to option B.",
]
MEAN_NONE = [
    "I doubt it is A.",
    "It is unlikely to be A.",
    "It does not seem to be A",
    "The answer is not the letter A",
    "A is the wrong answer.",
    "not A",
    "Not (A).",
    "not option A",
    "It is not A.",
    "It’s definitely not B",
    "The answer is not A.",
    "The answer isn't A.",
    "The answer cannot be A.",
    "The answer is **not** A",
    "The correct answer is NOT (C)",
    "I don't think it's A.",
    "I would not choose A.",
    "A is wrong.",
    "A is not correct.",
    "A isn't the answer.",
    "Answer A is incorrect.",
    "(A) is clearly false",
    "Option A can't be right.",
    "Anything but A",
    "Anything except A",
    "Neither A nor B",
    "Ruled out: A",
    "A and B are both wrong.",
    "Either A or B.",
    "The answer is either A or B.",
    "Answer: A, C",
    "The answers are A and C",
    "Answer: (A) or (B)",
    "A is correct. B is correct.",
    "The answer is A. Wait, A is wrong.",
    "A) Rome\nB) Paris\nC) Oslo",
    "Let f(a) = b, so x is 3.",
    "It is rich in vitamin C.",
    "Water boils at 100 °C",
    "As an AI, I cannot answer a question like that.",
    "A capital is a city.",
    "None of the above",
    "The answer is a bit unclear.",
]


def meant(text):
    return [letter for letter in "ABCDEFGHIJ" if metrics.multiple_choice(text, letter)]


@pytest.mark.parametrize("text", MEAN_B + IN_ORDER)
def test_an_answer_that_means_one_option(text):
    assert meant(text) == ["B"]


@pytest.mark.parametrize("text", MEAN_B)
def test_the_letter_a_is_told_from_the_article(text):
    swapped = re.sub(r"(?<![A-Za-z])[ABbＢ](?![A-Za-z]| common)", lambda found: SWAPS[found[0]], text)
    assert meant(swapped) == ["A"]


@pytest.mark.parametrize("text", MEAN_NONE)
def test_an_answer_that_means_none(text):
    assert meant(text) == []
