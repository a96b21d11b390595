"""Accuracy and time with and without SIMIT, on generated questions about scenes of shapes.

python -m benchmarks.simit
"""

from __future__ import annotations

import argparse
import platform
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import nbkit
from nbkit.metrics import exact_match
from nbkit.simit import SIMIT, SIMITConfig, skills

CONFIG = SIMITConfig(synthesis="decomposed", skills=["shapes"], k_max=2, attempts=2)


def questions(count: int, random: Random) -> Iterator[tuple[Any, str, str]]:
    """Each has a picture of two groups of shapes, and asks for one's number, colour or shape, or for the total."""
    for number in range(count):
        colours = random.sample(["red", "blue", "green", "yellow", "purple"], 2)
        shapes = random.sample(["circle", "square", "triangle", "star"], 2)
        counts, sides = [random.randint(2, 5) for _ in shapes], random.sample(["left", "right"], 2)
        groups = [
            {"count": n, "size": "large", "color": colour, "shape": shape, "position": side}
            for n, colour, shape, side in zip(counts, colours, shapes, sides, strict=True)
        ]
        kinds = [
            (f"How many {shapes[0]}s are there? Answer with a number.", counts[0]),
            (f"What color are the {shapes[0]}s? Answer with one word.", colours[0]),
            ("How many shapes are there in total? Answer with a number.", sum(counts)),
            (f"Are the {shapes[0]}s on the left or the right? Answer with one word.", sides[0]),
        ]
        question, answer = kinds[number % len(kinds)]
        yield skills()["shapes"].draw({"shapes": groups}), question, str(answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--backend", default="llama_cpp")
    parser.add_argument("--config", type=SIMITConfig.load, default=CONFIG, help="a saved SIMITConfig")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    *asked, warm_up = questions(args.questions + 1, Random(args.seed))
    results, plain_right, right = [], 0.0, 0.0
    with nbkit.load(args.model, backend=args.backend) as vlm:
        print(f"{platform.machine()}, {vlm.info}")
        vlm.generate(warm_up[:2], max_tokens=2)
        simit = SIMIT(vlm, args.config)
        for image, question, answer in asked:
            results.append(result := simit.answer(image, question, seed=args.seed))
            plain = result.first.answer.strip()  # the first answer is what the model says without SIMIT
            plain_right += exact_match(plain, [answer])
            right += exact_match(result.answer, [answer])
            work = f"{len(result.examples)} of {result.budget} examples, {result.cost.time_s:.1f} s"
            print(f"{question} [{answer}] {plain!r} -> {result.answer!r} ({work})", flush=True)
    plain_s, time_s = sum(r.first.profile.total_time_s for r in results), sum(r.cost.time_s for r in results)
    print(f"plain: {plain_right:.0f} of {len(results)} right, in {plain_s:.0f} s")
    print(f"SIMIT: {right:.0f} of {len(results)} right, in {time_s:.0f} s: {time_s / plain_s:.1f} times as long")
    print(f"unsure of {sum(bool(r.budget) for r in results)}, answered again {sum(bool(r.final) for r in results)}")
    for fate, count in Counter(each.reason or "Kept." for r in results for each in r.candidates).most_common():
        print(f"{count:4} {fate}")


if __name__ == "__main__":
    main()
