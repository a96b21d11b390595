"""SIMIT on generated questions with known answers.

python -m benchmarks.simit answers   # held-out questions, with and without it
python -m benchmarks.simit critic    # the critic's verdicts on true and false descriptions
python -m benchmarks.simit skills    # one imagined example with each skill
python -m benchmarks.simit tune      # `tune`, on questions of its own

`answers` keeps each result in --folder, and the same command carries on from there.
"""

from __future__ import annotations

import argparse
import math
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nbkit
from benchmarks.pictures import KINDS, Question, question
from nbkit.analysis.bench.environment import hardware
from nbkit.core.config import GenerationConfig
from nbkit.models.base import client_of
from nbkit.models.window import job_window
from nbkit.simit import SIMIT, SIMITConfig
from nbkit.simit.coroutines import Task, run_to_end
from nbkit.simit.critic import score_picture
from nbkit.simit.model_calls import ModelCalls
from tests.support.simit_specs import SPECS

CONFIG = SIMITConfig(synthesis="decomposed", skills=list(KINDS), k_max=1, attempts=1, repairs=1, max_tokens=12)
_AT_ONCE = 6


def answers(vlm: Any, args: argparse.Namespace) -> None:
    asked = {args.folder / f"{number}.json": question("held out", number) for number in range(args.questions or 108)}
    args.folder.mkdir(parents=True, exist_ok=True)
    for path in filter(Path.exists, asked):
        kept = nbkit.open_result(path)
        if (kept.model, kept.config, kept.seed) != (vlm.info, args.config, args.seed):
            raise SystemExit(f"{path} is from another model, config or seed. Name another --folder.")
    left = [path for path in asked if not path.exists()]
    for start in range(0, len(left), _AT_ONCE):
        if time.monotonic() > args.deadline:
            print(f"{len(left) - start} questions are left. Run this again.")
            return
        paths = left[start : start + _AT_ONCE]
        images, texts = [asked[path].image for path in paths], [asked[path].text for path in paths]
        began = time.perf_counter()
        SIMIT(vlm, args.config.replace(enabled=False)).answer_batch(images, texts)
        plain_s = time.perf_counter() - began  # SIMIT reuses the pictures that this encoded, so its time includes it
        results = SIMIT(vlm, args.config).answer_batch(images, texts, seed=args.seed)
        with (args.folder / "seconds.txt").open("a") as times:
            print(plain_s, time.perf_counter() - began, file=times)
        for path, result in zip(paths, results, strict=True):
            result.save(path)
        print(f"{len(asked) - len(left) + start + len(paths)} of {len(asked)}", flush=True)
    _report(list(asked.values()), [nbkit.open_result(path) for path in asked])
    plain_s, time_s = np.loadtxt(args.folder / "seconds.txt", ndmin=2).sum(axis=0)
    print(f"plain {plain_s:.0f} s, SIMIT {time_s:.0f} s: {time_s / plain_s:.1f} times as long")


def _report(asked: list[Question], results: list[Any]) -> None:
    frame = pd.DataFrame(
        {"kind": q.kind, "answer": q.answer, "plain": result.first.answer.strip(), "SIMIT": result.answer}
        for q, result in zip(asked, results, strict=True)
    )
    experiment = nbkit.grade(frame, predictions=["plain", "SIMIT"], answers="answer")
    print(experiment.summary.T, experiment.by("kind"), experiment.flips("SIMIT"), sep="\n\n")
    print(f"unsure of {sum(bool(r.budget) for r in results)}, answered again {sum(bool(r.final) for r in results)}")
    attempts = [(q.kind, each) for q, result in zip(asked, results, strict=True) for each in result.candidates]
    routed = [each.skill == kind for kind, each in attempts if each.skill]
    print(f"{len(attempts)} attempts; the router chose the question's own kind for {sum(routed)} of {len(routed)}")
    fates = Counter(re.split(r":| \d", each.reason or "Kept.")[0] for _, each in attempts)
    print(*(f"{count:4} {fate}" for fate, count in fates.most_common()), sep="\n")


def critic(vlm: Any, args: argparse.Namespace) -> None:
    asked = [question("critic", number) for number in range(args.questions or 27)]
    scores: list[dict[str, int]] = []

    def judge(calls: ModelCalls) -> Task[None]:
        for each, other in zip(asked, [*asked[1:], asked[0]], strict=True):
            scores.append({})
            for name, description in [
                ("true", each.true_description),
                ("one fact wrong", each.false_description),
                ("of another picture", other.true_description),
            ]:
                scores[-1][name] = yield from score_picture(calls, each.image, description)

    with job_window() as window:
        run_to_end(judge(ModelCalls(client_of(vlm), GenerationConfig(), {}, window)), window, lambda: None)
    print(f"Descriptions that pass, of {len(asked)}:", (pd.DataFrame(scores) >= args.config.pass_score).sum(), sep="\n")


def skills(vlm: Any, args: argparse.Namespace) -> None:
    """Whether a picture is right takes a look, so each result is saved."""
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, skill in nbkit.simit.skills().items():
        image = question("skills", list(KINDS).index(name)).image if name in KINDS else skill.draw(SPECS[name][0])
        config = args.config.replace(skills=[name], use_aba=False, k_max=1, use_examples=False, max_tokens=1)
        result = SIMIT(vlm, config).answer(image, "What is this?", seed=args.seed)
        result.save(args.folder / f"{name}.json")
        print(name, *result.candidates, flush=True)


def tune(vlm: Any, args: argparse.Namespace) -> None:
    asked = [question("tuning", number) for number in range(args.questions or 12)]
    tuning = SIMIT(vlm, args.config).tune(pd.DataFrame(asked), question="text", seed=args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    tuning.config.save(args.folder / "tuned.json")
    print(tuning, tuning.trials.head(2), tuning.tuning_score, tuning.config, tuning.to_frame(), sep="\n")


def main() -> None:
    measures = {measure.__name__: measure for measure in (answers, critic, skills, tune)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
    parser.add_argument("--backend", default="llama_cpp")
    parser.add_argument("--config", type=SIMITConfig.load, default=CONFIG, help="a saved SIMITConfig")
    parser.add_argument("--questions", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("build/simit"))
    parser.add_argument("--stop-after", type=float, default=math.inf, help="seconds after which no answers are begun")
    args = parser.parse_args()
    args.deadline = time.monotonic() + args.stop_after
    with nbkit.load(args.model, backend=args.backend) as vlm:
        print(hardware(), vlm.info, sep="\n")
        measures[args.measure](vlm, args)


if __name__ == "__main__":
    main()
