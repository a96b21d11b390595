"""Mistral's tekken.json repositories, with mistral-common installed. Only a child has it: it alters transformers."""

import base64
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import nbkit
from tests.support import mistral, seeing
from tests.support.kernel import ROOT
from tests.support.reference import ids_of, logprobs_of

QUESTION = "It's 'The' 12345 naïve 東京?"


def assert_matches(llm, model, own, parts):
    generation = llm.generate(parts, temperature=0, max_tokens=3)
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "url": url(p)} for p in parts]
    inputs = own.apply_chat_template([{"role": "user", "content": content}], return_tensors="pt", return_dict=True)
    ids, logprobs = seeing.greedy(model, inputs, 3)
    assert (generation.prompt_ids, ids_of(generation)) == (inputs["input_ids"][0].tolist(), ids)
    assert logprobs_of(generation) == pytest.approx(logprobs, abs=2e-3)
    assert llm.generate(QUESTION, raw=True, max_tokens=1).prompt_ids == own.encode(QUESTION)


def url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def check():
    kinds = {"both": {"converted": True}, "alone": {"converted": False}, "seeing": {"converted": True, "sees": True}}
    for name, options in kinds.items():
        model = mistral.saved_model(folder := Path(name).resolve(), **options)
        own = transformers.AutoTokenizer.from_pretrained(folder)
        assert type(own).__name__ == "MistralCommonBackend"
        picture = [seeing.circle("red").resize((64, 48))] if name == "seeing" else []
        loads = [(folder, {}), (model, {"tokenizer": own})] + [(folder, {"backend": "mlx"})] * (not picture)
        for source, given in loads:
            with nbkit.load(source, **given) as llm:
                assert_matches(llm, model, own, [*picture, QUESTION])


def test_ids_and_numbers_are_those_of_mistral_common(tmp_path):
    paths = [ROOT / ".venv/mistral", ROOT / ".venv/timm", ROOT]  # Pixtral's processor needs torchvision
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", "import tests.engines.transformers.test_mistral as t; t.check()"]
    child = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]


def test_a_tekken_file_that_cannot_be_used_is_explained(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    for text, cure in [("{}", "tekken.json is damaged"), ('{"config": {"pattern": "."}}', "install mistral-common")]:
        (folder / "tekken.json").write_text(text)
        with pytest.raises(nbkit.NbkitError, match=cure):
            nbkit.load(folder, backend="transformers")
