"""One view of each kind, from scripted models, with labels as long as people's are."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
from PIL import Image

import nbkit
from nbkit import ModelInfo, ProfilingData, StopReason
from nbkit.core.audio import Audio
from nbkit.core.progress import Progress
from nbkit.magics.listing import listing_view
from nbkit.models.base import client_of
from nbkit.models.mapping.run import MapRun
from nbkit.results.attribution import Attribution, Segment
from nbkit.results.occlusion import Occlusion
from nbkit.views.formats import FORMATS
from nbkit.views.generation import generation_view
from nbkit.views.streaming import progress_view
from tests.support import layered
from tests.support.imaginer import PICTURE, scripted
from tests.support.scripted import hashing, saying, with_logits
from tests.views.test_embedding_views import made

GREEN = (20, 160, 90)
TEXTS = (
    "The cat sat on the mat.",
    "WARNING: MAXIMUM MEMORY WAS EXCEEDED WHEN WOMBAT WORKERS WOKE",
    "A kitten is sleeping on the warm rug by the fire, dreaming of mice and of milk.",
    "W" * 60,
)
_MARKDOWN = "# Sleep\n\nTwo **tips**:\n\n| hour | cups |\n|---|---|\n| 8 | 2 |\n\n---\n\n```json\n[1, 2]\n```"
_LONG_NAME = "SmolLM2-135M-Instruct-with-a-longer-name"


def unsure():
    """A model to which every byte is as likely."""
    return with_logits([0] * 257, name=_LONG_NAME).llm()


def occlusion(side):
    """Of a green picture. Its first cell matters most."""
    drops = np.random.default_rng(0).normal(0, 0.3, (side, side, 1))
    drops[0, 0] = 3
    about = {"model": ModelInfo(source="m", backend="b"), "profile": ProfilingData(stop_reason=StopReason.COMPLETED)}
    return Occlusion(image=Image.new("RGB", (512, 384), GREEN), tokens=["Green"], token_drops=drops, **about)


def attribution(parts, tokens, drops, alone=None, role="user"):
    """Each part is a message of its own."""
    return Attribution(
        parts=list(parts),
        tokens=tokens,
        token_logprobs=np.zeros(len(tokens), np.float32),
        token_drops=np.array(drops, np.float32),
        token_alone=np.array(alone or drops, np.float32),
        model=ModelInfo(source="m", backend="b"),
        profile=ProfilingData(stop_reason=StopReason.COMPLETED),
        _segments=[Segment(number, role, "text", text, number) for number, text in enumerate(parts)],
    )


def _found(*results):
    def finder(_):
        return list(results)

    return nbkit.load(finder).infer(Image.new("RGB", (900, 500), GREEN))


def _at_gpu_speed(row):
    """A scripted model's own speed varies, and its digits decide how wide the table is."""
    times = [row.prompt_tokens / speed for speed in (90_000, 110_000)]
    runs = zip(row.profiles, times, strict=True)
    return replace(row, profiles=tuple(replace(run, prompt_time_s=s, ttft_s=s, decode_time_s=0.01) for run, s in runs))


def _inside():
    seen = {"tokens": [*layered.WORDS, *["[media]"] * 64, *layered.WORDS], "layers": range(30)}
    return {
        "lens": layered.lens(**seen),
        "tracking lens": layered.lens(" Mary"),
        "lens chart": layered.lens().plot(),
        "attention": layered.attention(9, **seen),
        "head": layered.attention(**seen).head(2, 1),
        "patching": layered.patching(layers=range(30)),
        "patching of heads": layered.patching(heads=32),
        "activations": layered.activations(**seen),
        "direction": nbkit.Direction(vector=[3, 4], layer=2, model=unsure().info, stream_norm=20.0),
    }


def views():
    answer, marked = hashing().llm().generate("x", max_tokens=60, seed=0), saying(_MARKDOWN).llm().generate("x")
    models = {name: hashing(name=_LONG_NAME).llm() for name in ("full", "q8_0")} | {"q4_k_m": unsure()}
    bench = nbkit.bench(dict(list(models.items())[:2]), prompt_tokens=(8, 1024), new_tokens=3, repeats=2)
    bench = replace(bench, rows=type(bench.rows)(map(_at_gpu_speed, bench.rows)))
    profile = ProfilingData(
        load_time_s=2, prompt_time_s=0.5, ttft_s=0.5, decode_time_s=0.3, prompt_tokens=5000, cached_tokens=1200,
        generated_tokens=3, token_times_s=(0.5, 0.6, 0.8), peak_memory_bytes=10**9,
    )  # fmt: skip
    few, many = made(4, texts=TEXTS), made(12, texts=TEXTS * 3)
    frame = pd.DataFrame({"text": TEXTS * 3, "label": ["12", "34"] * 6})
    evaluation = nbkit.evaluate(unsure(), frame, "{{text}}", answers="label", choices=["12", "34"])
    run = MapRun(
        client_of(unsure()),
        pd.DataFrame({"text": [*TEXTS, None]}),
        "{{text}}",
        nbkit.GenerationConfig(choices=["12", "34"]),
    )
    run.run()
    return {
        "map": run.view().ended("out"),
        "evaluation": evaluation,
        "calibration": evaluation.plot(),
        "neighbours": many.nearest(2, k=5),
        "models": listing_view(SimpleNamespace(names_of=lambda _: ["llm"], is_current=lambda _: True)),
        "answer": answer,
        "media": replace(answer, images=[PICTURE] * 2, audio=[Audio(np.zeros(1600, np.float32))]),
        **{form: generation_view(marked, form=form) for form in FORMATS},
        "thinking": saying("<think>", "It is 4.", "</think>", "4").llm().generate("x"),
        "choices": unsure().generate("x", choices=["12", "34", TEXTS[2]], seed=0),
        "fields": unsure().generate(
            "x", schema={"items": {"enum": [*TEXTS, True]}, "minItems": 2, "maxItems": 2}, seed=0
        ),
        "samples": unsure().sample("x", n=30, accept=lambda token: token in (97, 98, 256), max_tokens=4, seed=0),
        "scores": unsure().score("1 and 2"),
        "progress": progress_view(Progress("Downloading", 3e7, 1e8, "bytes")),
        "profile": profile,
        "compare": nbkit.compare(models, prompt="x", max_tokens=20),
        "perplexity": nbkit.perplexity(unsure(), TEXTS[2] * 3),
        "bench": bench,
        "bench chart": bench.plot(),
        "similarity of few": few.heatmap(),
        "similarity": many.heatmap(),
        "similarity of many": made(32, texts=TEXTS * 8).heatmap(),
        "text map": many.map(),
        "boxes": _found({"label": TEXTS[2], "score": 0.9, "bbox": (600, 20, 280, 90)}, {"embedding": [1, -1]}),
        "words": _found({"text": TEXTS[0], "score": 0.9, "bbox": (600, 20, 280, 30)}),
        "occlusion": occlusion(4),
        "fine occlusion": occlusion(16),
        "attribution": attribution(TEXTS, [TEXTS[0], " ", TEXTS[3]], [[9, 0, 1], [-3, 0, 0], [0, 0, 0], [0, 0, 14]]),
        **_inside(),
        "simit": scripted({"critic": ["10", "80"]})[0].answer(PICTURE, "How many?", seed=3),
    }
