"""A whole run of SIMIT on a real model, with the critic and the filter on. The budget is fixed, as it is sure."""

import nbkit
from nbkit.simit import SIMIT, SIMITConfig, skills
from tests.support.seeing import SMOLVLM
from tests.support.simit_specs import group

QUESTION = "How many circles are there?"
# The first attempt that is kept ends the run. The rest are spare, for a CPU whose arithmetic draws other tokens.
CONFIG = SIMITConfig(synthesis="decomposed", skills=["shapes"], use_aba=False, k_max=1, attempts=30, cheap_attempts=30)


def test_a_picture_is_imagined_drawn_and_used_in_the_final_prompt():
    shapes = skills()["shapes"]
    picture = shapes.draw({"shapes": [group(7, "blue", "circle")]})
    with nbkit.load(SMOLVLM, backend="llama_cpp") as vlm:
        result = SIMIT(vlm, CONFIG).answer(picture, QUESTION, seed=0, max_tokens=12)
    assert (result.budget, len(result.examples)) == (1, 1), result.to_frame().to_string()
    example, final = result.examples[0], result.final
    assert (example.score >= 50, 0.2 <= example.confidence <= 0.9) == (True, True)
    assert final.images == [shapes.draw(example.spec), picture]
    assert final.prompt.index(f"Question: {example.question}\nAnswer: {example.answer}") < final.prompt.rindex(QUESTION)
    assert len(final.prompt_ids) > len(result.first.prompt_ids) + 64  # a picture's tokens
    assert result.answer == final.text.strip() != ""
