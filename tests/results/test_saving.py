"""Every result is saved and reopened whole. A file is somebody else's data, and a bad one is refused with the cause."""

import base64
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError, open_result
from nbkit.media.images import encoded
from nbkit.results.display import Displayed, draw
from nbkit.results.embeddings import embeddings_of
from nbkit.results.saving import FORMATS
from tests.support import saved
from tests.support.saved import STORED, assert_same
from tests.support.scripted import hashing, saying

DATA = STORED.parent
MARKUP = "<x9 a='\">"


@pytest.fixture(scope="module")
def results():
    return saved.results()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.json"


def stored(name):
    return json.loads(max(STORED.glob(f"{name}-v*.json")).read_text())


def opened(path, document, **options):
    path.write_text(json.dumps(document))
    return open_result(path, **options)


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


def test_every_kind_of_result_has_a_format_an_example_and_a_stored_file(results):
    ours = {each for each in descendants(Displayed) if each.__module__.startswith("nbkit.")}
    kinds = {each for each in ours if not ours & set(each.__subclasses__())}
    assert kinds == {each for each in FORMATS if each in ours} == set(map(type, results.values()))
    assert len({FORMATS[each].name for each in kinds}) == len(kinds)
    assert [name for name, result in results.items() if not saved.stored_path(name, result).exists()] == []
    described = (DATA.parents[1] / "docs/formats.md").read_text()
    assert [each for each in kinds if f"`nbkit.{FORMATS[each].name}` | {FORMATS[each].version}" not in described] == []


def test_every_result_survives_whole(results, path):
    for name, result in results.items():
        result.save(path)
        json.loads(path.read_text(), parse_constant=pytest.fail)
        assert_same(back := open_result(path), result, name)
        assert back._repr_mimebundle_() == result._repr_mimebundle_(), name


@pytest.mark.parametrize("file", sorted(STORED.iterdir()), ids=lambda file: file.stem)
def test_a_format_changes_only_with_its_version(file, path):
    (result := open_result(file)).save(path)
    if file == saved.stored_path(file.name.rpartition("-")[0], result):
        assert saved.unpacked(json.loads(path.read_text())) == saved.unpacked(json.loads(file.read_text()))


def test_files_open_and_display_in_a_fresh_process_with_no_model_or_pickle():
    script = """if True:
        import nbkit, pickle, sys
        pickle.load = pickle.loads = pickle.Unpickler = None
        assert all(nbkit.open_result(path)._repr_mimebundle_() for path in sys.argv[1:])
        assert not {"torch", "transformers", "llama_cpp"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, *STORED.iterdir()], check=True)


def test_what_the_first_release_stored_opens_and_can_be_saved(path):
    for file in (DATA / "0.1.0/generation.json", *DATA.glob("generation-v*.json")):
        assert open_result(file).text == json.loads(file.read_text())["text"]
    assert open_result(DATA / "simit-config-v1.json") == nbkit.simit.SIMITConfig.load(DATA / "simit-config-v1.json")
    with_media = pickle.loads(gzip.decompress((DATA / "first-release-media.pickle.gz").read_bytes()))["results"]
    plain = pickle.loads((DATA / "first-release.pickle").read_bytes())["results"]
    real = [pickle.loads(file.read_bytes()) for file in DATA.glob("0.1.0/*.pickle")]
    olds = [each for each in (*with_media.values(), *plain.values(), *real) if isinstance(each, Displayed)]
    assert len(olds) >= 25
    for old in olds:
        old.save(path.with_suffix(".html"))
        old.save(path)
        assert open_result(path)._repr_mimebundle_() == old._repr_mimebundle_()


def test_a_reopened_direction_steers_as_before(path):
    with nbkit.load("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        direction = llm.direction(["I love it."], ["I hate it."], layer=15)
        direction.save(path)
        first, second = (llm.with_steering(each).score("So good.") for each in (direction, open_result(path)))
        assert (first.model, first.logprob) == (second.model, pytest.approx(second.logprob, abs=1e-4))
        for result in (llm.lens("Hi there"), llm.attention("Hi there"), llm.generate("Hi", max_tokens=3), first):
            result.save(path)
            assert_same(open_result(path), result)


def edited(name, **changes):
    return json.dumps(stored(name) | changes).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: edited("lens")[:-40], "damaged: it is not whole JSON"),
        (lambda: b'{"format": "nbkit.lens", "ids": ' + b"[" * 100_000, "not whole JSON"),
        (lambda: b"text,answer\na,b\n", "does not begin as nbkit's files do"),
        (lambda: b'{"a": 1}', "not a saved nbkit result"),
        (lambda: pickle.dumps(nbkit.ProfilingData()), "is a pickle"),
        (lambda: b"<!doctype html>", "is a page"),
        (lambda: edited("lens", version=2), "version 2, and this nbkit reads up to 1. Upgrade"),
        (lambda: edited("lens", version="1"), "no nbkit writes"),
        (lambda: edited("lens", format="nbkit.os.system"), "does not know. Upgrade"),
        (lambda: edited("lens", tokens=["a"]), "damaged: ids has the shape"),
        (lambda: edited("lens", extra=1), "unknown key 'extra'"),
        (lambda: edited("lens").replace(b'"answer_start": null, ', b""), "it has no 'answer_start'"),
        (lambda: edited("lens", model=stored("lens")["model"] | {"n_ctx": "8"}), "in model.n_ctx, '8' is not a whole"),
        (lambda: edited("direction", vector={"dtype": "O", "shape": [1], "bytes": ""}), "not a dtype"),
        (lambda: edited("direction", vector={"dtype": "float32", "shape": [2], "bytes": "AAAAAA=="}), "not those of"),
        (lambda: edited("direction", vector={"dtype": "float32", "shape": [2], "zlib": "AAAAAA=="}), "not those of"),
        (lambda: edited("neighbours", indices=[{"$": "os.system", "value": "x"}] * 2), "not a kind of value"),
        (lambda: edited("occlusion", image=encoded(saved.PICTURE, "GIF")), "not a PNG"),
        (lambda: edited("generation", audio=["AAAA"]), "not a mono WAV"),
        (lambda: b'{"format": "nbkit.map", "version": 2}\n{}\n', "version 2.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_left_as_it_is(content, cause, path):
    path.write_bytes(content())
    with pytest.raises(NbkitError, match=cause):
        open_result(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (content(), [path])


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for given, cause in [("missing", "No such file"), ("pipe", "a pipe"), ("", "directory")]:
        with pytest.raises(NbkitError, match=cause):
            open_result(tmp_path / given)


def test_a_file_cannot_name_another_to_be_read(path, tmp_path):
    (grammar := tmp_path / "private.gbnf").write_text('root ::= "private"')
    (tools := tmp_path / "tools.json").write_text('{"name": "private"}')
    document = stored("generation")
    back = opened(path, document | {"config": document["config"] | {"grammar": str(grammar)}})
    assert back.config.grammar == str(grammar)
    with pytest.raises(NbkitError, match="damaged"):
        opened(path, document | {"config": document["config"] | {"tools": [str(tools)]}})


def test_a_small_file_cannot_take_much_memory(path):
    zeros = base64.b64encode(zlib.compress(bytes(20_000_000))).decode()
    rows = stored("evaluation")["rows"] | {"index": {"name": None, "range": [0, 10**10, 1]}}
    picture = encoded(Image.new("1", (12_000, 12_000)))
    cases = [
        ("direction", {"vector": {"dtype": "float32", "shape": [10**9], "zlib": zeros}}, "max_bytes"),
        ("direction", {"vector": {"dtype": "float32", "shape": [2], "zlib": zeros}}, "damaged"),
        ("activations", {"residual": {"dtype": "float32", "shape": [10**10, 0, 1], "bytes": ""}}, "max_bytes"),
        ("occlusion", {"image": picture}, "max_bytes"),
        ("generation", {"images": [picture]}, "max_bytes"),
        ("evaluation", {"rows": rows}, "max_bytes"),
    ]
    for name, changes, cause in cases:
        document = stored(name) | changes
        tracemalloc.start()
        with pytest.raises(NbkitError, match=cause):
            opened(path, document)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5_000_000
    plain = stored("direction") | {"vector": {"dtype": "float32", "shape": [5_000_000], "zlib": zeros}}
    assert len(opened(path, plain).vector) == 5_000_000
    with pytest.raises(NbkitError, match="more than 1,000"):
        open_result(path, max_bytes=1000)


def places(data, seen, key=None):
    """The holder and the key of a value under each pair of keys."""
    for inner, value in data.items() if isinstance(data, dict) else enumerate(data[:1]):
        if (key, inner) not in seen or isinstance(key, int):
            seen.add((key, inner))
            yield data, inner
            if isinstance(value, (dict, list)):
                yield from places(value, seen, inner)


def test_no_value_in_a_file_becomes_markup(path):
    shown, seen = 0, set()
    for file in sorted(STORED.iterdir()):
        document = json.loads(file.read_text())
        for holder, key in list(places(document, seen, file.name)):
            kept, holder[key] = holder[key], MARKUP
            try:
                page = draw(opened(path, document), "page", versions={MARKUP: MARKUP})
            except NbkitError:
                continue
            finally:
                holder[key] = kept
            shown += 1
            assert "<x9" not in page, (file.name, key)
    assert shown > 100


@pytest.mark.parametrize("name", ["kept.json", "kept.html"])
def test_a_failed_save_leaves_the_old_file(results, name, tmp_path, monkeypatch):
    (old := tmp_path / name).write_text("mine")
    with pytest.raises(NbkitError, match=r"Cannot save this Lens: in targets, 5 is not text"):
        replace(results["lens"], targets=[5]).save(old.with_suffix(".json"))
    with pytest.raises(NbkitError, match=r"not what \.csv promises"):
        results["lens"].save(old.with_suffix(".csv"))

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(NbkitError, match="Free some space"):
        results["lens"].save(old)
    assert (old.read_text(), list(tmp_path.iterdir())) == ("mine", [old])


def test_nbkits_own_texts_lose_home_paths_and_credentials(results, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", home := str(tmp_path / "ada-lovelace"))
    url = "https://ada:hunter2@example.org/a.png?author=2&api_key=hunter2&X-Amz-Signature=hunter2"
    model = nbkit.ModelInfo(source=f"{home}/m.gguf", backend="b", device=url, changes=(f"with {home}/lora",))
    about = {"model": model, "notes": (f"Cannot read {url} or '{home}'.",)}
    rows = results["evaluation"].to_frame().assign(error=[f"Cannot read {home}/a.png.", None, None, url])
    evaluation, vectors = replace(results["evaluation"], **about, _rows=rows), results["embeddings"]
    answer, reading = replace(results["generation"], **about), results["comparison"].readings[0]
    for result in (
        nbkit.Experiment.of({model.source: evaluation, "b": evaluation}),
        replace(results["comparison"], readings=[replace(reading, name=model.source, model=model, answer=answer)]),
        replace(results["samples"], **about, generations=(answer, answer)),
        replace(results["vision"], **about, _source=f"{home}/cat.png"),
        embeddings_of(np.array(vectors), replace(vectors._provenance, **about)),
        evaluation,
    ):
        for name in ("out.html", "out.json"):
            result.save(tmp_path / name)
            assert not [each for each in ("lovelace", "hunter2") if each in (tmp_path / name).read_text()], result
    back = open_result(tmp_path / "out.json")
    assert (back.model.source, back.to_frame()["error"].iloc[0]) == ("~/m.gguf", "Cannot read ~/a.png.")
    assert back.model.device == "https://example.org/a.png?author=2&api_key=…&X-Amz-Signature=…"
    assert (evaluation.model, evaluation.to_frame()["error"].iloc[3]) == (model, url)


def test_users_and_models_texts_are_never_rewritten(path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    texts = ["/home/ada/x", "db://me:pw@host/a"]
    graded = nbkit.grade(pd.DataFrame({"question": texts, "answer": texts[::-1], "output": texts}))
    for result in (graded, saying("ok").llm().generate(" ".join(texts))):
        result.save(path)
        assert_same(open_result(path), result)
        result.save(page := path.with_suffix(".html"))
        assert all(each in page.read_text() for each in texts)


def test_columns_that_no_prompt_used_are_left_out_but_pairs_are_kept(path):
    people = [f"person{at}@example.org" for at in range(8)]
    frame = pd.DataFrame({"email": people, "id": range(8), "text": list("aaaabbbb"), "topic": list("xy" * 4)})
    frame = frame.assign(remark=[*people[:2], *[None] * 6], aside=[people[0], *[""] * 7])
    frame, llm = frame.assign(answer=["12", "34", "34", "12"] * 2), saved.gallery.unsure()
    runs = {
        name: nbkit.evaluate(llm, rows, "{{text}}", choices=choices)
        for name, rows, choices in [
            ("a", frame, ["12", "34"]),
            ("b", frame.iloc[[3, 1, 7, 0, 5, 6]].reset_index(drop=True), ["34", "12"]),
        ]
    }
    for on in (None, "id"):
        (experiment := nbkit.Experiment.of(runs, on=on)).save(path)
        assert "person" not in path.read_text()
        back = open_result(path)
        for frame_of in (lambda each: each.summary, lambda each: each.flips("b"), lambda each: each.by("topic")):
            pd.testing.assert_frame_equal(frame_of(back), frame_of(experiment))
        assert (len(back.flips("b")), "id" in back["a"]._columns) == (6, on == "id")
    with pytest.raises(NbkitError, match="save left out"):
        back["a"].by("email")
    assert len(runs["a"].by("email")) == 8
    document = json.loads(path.read_text())
    document["pairs"]["b"]["other"] = document["pairs"]["b"]["reference"]
    with pytest.raises(NbkitError, match="pairs are not rows"):
        opened(path, document)


def test_a_reopened_result_keeps_the_versions_that_it_was_saved_with(path):
    opened(path, stored("lens") | {"saved_with": {"nbkit": "0.0.7"}}).save(page := path.with_suffix(".html"))
    assert "Saved with nbkit 0.0.7." in page.read_text()


def test_a_transcripts_page_leads_with_its_words(results):
    page = draw(replace(results["transcript"], prompt="<|startoftranscript|><|en|>"), "page", versions={})
    assert "<h1>Transcript</h1>" in page
    assert page.index("0:00.5") < page.index("startoftranscript")


def test_a_checkpoint_is_read_while_it_is_written_and_never_touched(tmp_path):
    frame, file, meanwhile = pd.DataFrame({"text": list("abcde")}), tmp_path / "rows.jsonl", []

    def first_letter(text):
        meanwhile.append(len(open_result(file)))
        return text[:1]

    with hashing().llm() as llm:
        done = llm.map(frame, "{{text}}", max_tokens=3, checkpoint=file)
        with pytest.warns(UserWarning, match="none is reused"):
            voted = llm.map(frame, "{{text}}", max_tokens=1, samples=3, checkpoint=file, vote_on=first_letter)
    assert 5 <= meanwhile[0] < meanwhile[-1] <= 10
    file.write_bytes(torn := file.read_bytes() + b'{"key": "cut", "outp')
    rows, columns = open_result(file), ["output", "confidence", "stop_reason", "generated_tokens", "seed"]
    assert rows[:5].sort_values("row")[columns].to_numpy().tolist() == done[columns].to_numpy().tolist()
    assert rows[5:].sort_values("row")["voters"].tolist() == voted["voters"].tolist()
    assert file.read_bytes() == torn
    file.write_bytes(torn.replace(b'"stop_reason"', b"", 1))
    with pytest.warns(UserWarning, match="1, from line 2"):
        assert len(open_result(file)) == 9


def test_an_experiments_checkpoint_names_its_runs(tmp_path):
    frame, file = pd.DataFrame({"text": list("ab"), "answer": "12"}), tmp_path / "grid.jsonl"
    prompts, options = {"terse": "{{text}}", "polite": "Please {{text}}"}, {"choices": ["12", "34"], "checkpoint": file}
    experiment = nbkit.evaluate(saved.gallery.unsure(), frame, prompts, **options)
    for name, rows in open_result(file).set_index(["run", "row"]).sort_index().groupby("run"):
        assert rows["p_12"].tolist() == experiment[name].to_frame()["p_12"].tolist()


def test_a_result_may_hold_an_older_profile(path):
    older = {key: value for key, value in stored("scores")["profile"].items() if key != "guessed_tokens"}
    assert opened(path, stored("scores") | {"profile": older | {"version": 1}}).profile.guessed_tokens is None


def test_a_checkpoint_of_the_first_release_is_read(tmp_path):
    lines = [json.loads(line) for line in (DATA / "map-first-release.jsonl").read_text().splitlines()[1:]]
    copy = Path(shutil.copy(DATA / "map-first-release.jsonl", tmp_path))
    assert open_result(copy)["output"].tolist() == [each["output"] for each in lines]
    assert list(tmp_path.iterdir()) == [copy]


def test_an_array_made_from_embeddings_says_why_it_cannot_be_saved(results, path):
    with pytest.raises(NbkitError, match="has no texts"):
        results["embeddings"].T.save(path)
    results["embeddings"].save(path)
    assert not np.asarray(open_result(path)).flags.writeable
