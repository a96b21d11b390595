"""A small result of each kind, and a comparison of two that misses nothing.

`python -m tests.support.saved` stores the examples that tests/data/results lacks. Keep released ones.
"""

import array
import dataclasses
import io
import zlib
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import nbkit
from nbkit.core.call_format import CallFormat
from nbkit.core.thinking import ReplyFormat
from nbkit.results.saving import FORMATS
from nbkit.simit.tuned import HeldOut, Trial, Tuning
from tests.support import gallery, layered
from tests.support.calling import WEATHER
from tests.support.imaginer import imaginer, scripted
from tests.support.scripted import hashing, saying
from tests.views.test_embedding_views import made

STORED = Path(__file__).parents[1] / "data/results"
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8))
_BRIEF = {"top_logprobs": 1, "seed": 0}


def _calling():
    written = CallFormat(style="json", opening="<call>", heads=("{name}",), closing="</call>", starts=("<call>",))
    answer = saying("<call>weather", '{"city": "Oslo"}', "</call>").llm().generate("x", **_BRIEF)
    return replace(answer, config=nbkit.GenerationConfig(tools=[WEATHER]), _format=ReplyFormat(calls=written))


def _vision():
    mask = np.arange(48).reshape(6, 8) % 3 == 0
    found = [{"label": "cat", "score": 0.9, "bbox": (1, 2, 3, 4), "mask": mask}, {"text": "Hi", "embedding": [1, -1]}]

    def finder(_):
        return found

    return nbkit.load(finder).infer(PICTURE)


def _evaluations():
    days = pd.date_range("2024-03-30", periods=4, tz="Europe/Oslo", name="day")
    frame = pd.DataFrame({"text": list("abcd"), "answer": ["12", "34", "12", None], "topic": list("xyxy")}, days)
    prompts = {"terse": "{{text}}", "polite": "Please: {{text}}"}
    experiment = nbkit.evaluate(gallery.unsure(), frame, prompts, choices=["12", "34"], by="topic")
    seen = nbkit.evaluate(imaginer()[0], pd.DataFrame({"image": [PICTURE], "answer": "5"}), "{{image}} How many?")
    graded = nbkit.grade(frame.assign(output="12"), metric=lambda said, accepted: said in accepted)
    runs = {"evaluation": experiment["polite"], "pictures": seen, "graded": graded}
    return {"experiment": experiment, **runs, "confusion": experiment["terse"].confusion()}


def _tuning():
    config = nbkit.simit.SIMITConfig(skills=["shapes"])
    trials = [Trial(config.replace(enabled=False), 0.5, 0, 0), Trial(config, 0.75, 1.5, 1)]
    held_out = [HeldOut(("a", pd.Timestamp("2024-01-02")), "4", "5", 0, 1, 2, 1)]
    return Tuning(metric="exact_match", tuning_rows=4, _best=trials[1], _trials=trials, _held_out=held_out)


def results():
    llm, chatty = hashing().llm(), saying("Ye", "s", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    answer = chatty.llm().generate("Is it? Say.", system="Be brief.", stop="!", **_BRIEF)
    sounds = [nbkit.Audio(np.array([0.5, -0.25], np.float32)), nbkit.Audio(np.array([0.1, 1.5], np.float32))]
    vectors, few = made(3, dim=2), {"tokens": layered.WORDS[1:4], "layers": (0, 2)}
    labels = pd.MultiIndex.from_arrays(
        [list("xxy"), pd.to_datetime(["2024-01-01", "2024-01-02", None])], names=["a", "b"]
    )
    vectors = type(vectors)._of(np.array(vectors), replace(vectors._provenance, index=labels))
    picture = Image.new("RGB", (8, 6), "green")
    simit = scripted({"critic": ["10", "80"]}, k_max=1)[0].answer(PICTURE, "How many?", seed=3)
    return {
        "generation": replace(answer, images=[PICTURE], audio=sounds, notes=("A note.",)),
        "transcript": replace(answer, audio=sounds[:1], segments=[nbkit.Segment(start_s=0, end_s=0.5, text="Yes")]),
        "choices": gallery.unsure().generate("x", choices=["a", "b"], **_BRIEF),
        "fields": gallery.unsure().generate("x", schema={"type": "boolean"}, **_BRIEF),
        "calls": _calling(),
        "searched": (searched := llm.generate("x", beams=2, max_tokens=2, **_BRIEF)),
        "beams": searched.beams,
        "scores": llm.score("ab", prompt="c", top_logprobs=1),
        "profile": answer.profile,
        "comparison": nbkit.compare({"a": llm, "b": gallery.unsure()}, prompt="x", max_tokens=1),
        "benchmark": nbkit.bench({"a": llm}, prompt_tokens=8, new_tokens=2, repeats=2),
        "perplexity": nbkit.perplexity(llm, "Håp og tro", window=8, stride=4),
        "embeddings": vectors,
        "neighbours": vectors.nearest(0),
        "vision": (vision := _vision()),
        "finding": vision[0],
        "activations": layered.activations(**few),
        "lens": layered.lens(" Mary", **few),
        "attention": layered.attention(2, **few),
        "patching": layered.patching(**few),
        "direction": nbkit.Direction(vector=[3, 4], layer=2, model=llm.info, _signature=np.ones(2, np.float32)),
        "occlusion": replace(gallery.occlusion(2), image=picture),
        "attribution": chatty.llm().attribute(answer),
        "samples": llm.sample("x", n=2, max_tokens=1, key=lambda gen: (len(gen.text), {1}), **_BRIEF),
        "simit": replace(
            simit, candidates=tuple(replace(each, image=picture.copy()) for each in simit.candidates), final=None
        ),
        "tuning": _tuning(),
        **_evaluations(),
    }


def assert_same(found, expected, where="result"):
    """Private fields too, and the types of things. A number may change its class, but not its value."""
    if isinstance(expected, nbkit.Embeddings):
        assert_same(found._provenance, expected._provenance, where)
    if isinstance(expected, (int, float, np.number)) and not isinstance(expected, bool):
        assert found == expected or (found != found and expected != expected), where
        return
    if isinstance(expected, (str, Image.Image)):
        assert found == expected, where
        return
    assert type(found) is type(expected), where
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_index_type=True)
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(found, expected, exact=True)
    elif isinstance(expected, (np.ndarray, array.array)):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        assert found.tolist() == expected.tolist() if found.dtype == object else found.tobytes() == expected.tobytes()
    elif dataclasses.is_dataclass(expected):
        for name in (each.name for each in dataclasses.fields(expected) if each.name not in ("_source", "_pairs")):
            assert_same(getattr(found, name), getattr(expected, name), f"{where}.{name}")
    elif isinstance(expected, (list, tuple, dict)):
        pairs = (list(each.items()) if isinstance(each, dict) else each for each in (found, expected))
        for at, pair in enumerate(zip(*pairs, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    else:
        assert found is expected or found == expected, where


def unpacked(data):
    """A document with its arrays and pictures decoded, since compressors differ between machines."""
    if isinstance(data, dict):
        return {
            key: zlib.decompress(b64decode(each)) if key == "zlib" else unpacked(each) for key, each in data.items()
        }
    if isinstance(data, str) and data.startswith("iVBORw0KGgo"):
        return Image.open(io.BytesIO(b64decode(data))).tobytes()
    return list(map(unpacked, data)) if isinstance(data, list) else data


def stored_path(name, result):
    return STORED / f"{name}-v{FORMATS[type(result)].version}.json"


if __name__ == "__main__":
    for name, result in results().items():
        if not (path := stored_path(name, result)).exists():
            result.save(path)
