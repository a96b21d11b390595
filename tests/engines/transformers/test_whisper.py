"""Whisper against transformers' own, on synthesised speech."""

import gc
import pickle
import re
import weakref

import numpy as np
import pytest
import soundfile
import torch
import transformers
from rapidfuzz.distance import Levenshtein

import nbkit
from nbkit.engines.transformers import whisper_audio
from tests.support.voice import RATE, spoken

WHISPER = "openai/whisper-tiny"
SENTENCE = "The quick brown fox jumps over the lazy dog."
STORY = [
    "The train left the station early in the morning.",
    "A farmer was walking across the field with his dog.",
    "The children were singing on their way to school.",
    "In the afternoon it began to rain very hard.",
    "We found a small hotel near the river and had dinner there.",
    "At last the clouds went away and we could see the stars.",
]


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture(scope="module")
def whisper():
    with nbkit.load(WHISPER) as model:
        yield model


@pytest.fixture(scope="module")
def own():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    return model, transformers.WhisperProcessor.from_pretrained(WHISPER)


@pytest.fixture(scope="module")
def sentence():
    return nbkit.open_audio(spoken(SENTENCE), rate=RATE)


@pytest.fixture(scope="module")
def story():
    """A sentence every 7.1 s, so that the fifth is cut by the end of the first window."""
    audio = nbkit.open_audio(np.concatenate([np.pad(spoken(s), (0, RATE * 7))[:156_555] for s in STORY]), rate=RATE)
    assert np.abs(audio.samples[int(29.8 * 16_000) : int(30.2 * 16_000)]).max() > 0.1
    return audio


@pytest.fixture(scope="module")
def said(whisper, sentence, tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("audio") / "fox.wav", sentence.samples, 16_000, "FLOAT")
    return whisper.transcribe(path)


def test_a_sentence_is_transcribed(whisper, said, sentence):
    assert isinstance(whisper, nbkit.Transcriber)
    assert words(said.text) == words(SENTENCE)
    assert said.text.startswith("The")
    assert said.segments is None
    assert all(said.text[token.offset :].startswith(token.text) for token in said.tokens)
    assert said.prompt == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    assert [note.split(" (")[0] for note in said.notes] == ["Detected English"]
    assert (said.stop_reason, said.end_token.text, said.audio) == ("eos", "<|endoftext|>", [sentence])
    profile = said.profile
    assert profile.audio_duration_s == pytest.approx(len(spoken(SENTENCE)) / RATE, abs=1e-3)
    assert profile.real_time_factor == profile.total_time_s / profile.audio_duration_s
    assert profile.generated_tokens == len(said.tokens)
    assert 0 < profile.prompt_time_s <= profile.ttft_s < profile.total_time_s


def test_tokens_and_numbers_are_transformers_own(said, own, sentence):
    model, processor = own
    inputs = processor(np.array(sentence.samples), sampling_rate=16_000, return_tensors="pt")
    made = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    tokens = [*said.tokens, said.end_token]
    assert made.sequences[0].tolist() == said.prompt_ids + [token.id for token in tokens]
    for token, logits in zip(tokens, made.logits, strict=True):
        expected = torch.distributions.Categorical(logits=logits[0])
        assert token.logprob == pytest.approx(expected.logits[token.id].item(), abs=1e-3)
        assert token.entropy == pytest.approx(expected.entropy().item(), abs=1e-3)
        assert [other.id for other in token.top] == logits[0].topk(5).indices.tolist()


def test_a_long_recording_is_what_transformers_makes_of_it(whisper, own, story):
    model, processor = own
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
    inputs = processor(np.array(story.samples), sampling_rate=16_000, **options)
    expected = model.generate(**inputs, return_timestamps=True, language="en")[0].tolist()
    generation = whisper.transcribe(story, language="English")
    end = processor.tokenizer.eos_token_id
    assert [token.id for token in generation.tokens] == [token for token in expected if token < end]
    assert Levenshtein.normalized_distance(words(generation.text), words(" ".join(STORY))) < 0.1
    assert words(generation.text).count("hotel") == 1
    assert generation.profile.audio_duration_s == story.duration_s > 40
    assert all(other.text for token in generation.tokens for other in token.top)
    assert list(generation.profile.token_times_s) == sorted(set(generation.profile.token_times_s))


def placed(starts_s, total_s, texts=STORY, language=None):
    """Sentences that begin at known times, over faint noise. Also gives when each begins and ends."""
    samples, times = np.random.default_rng(0).normal(0, 0.001, int(total_s * RATE)), []
    for start_s, text in zip(starts_s, texts, strict=False):
        sound = spoken(text, language)
        samples[int(start_s * RATE) :][: len(sound)] += sound
        times.append((start_s, start_s + len(sound) / RATE))
    return nbkit.open_audio(samples, rate=RATE), times


RUSSIAN = ["Доброе утро, как ваши дела?", "Я очень люблю музыку."]


@pytest.mark.parametrize(
    ("recording", "language", "translate", "holds"),
    [
        (([0, 4, 8], 12), "en", False, "farmer"),
        (([0, 7.1, 14.2, 21.3, 28.4, 35.5], 43), "en", False, "hotel"),
        (([0, 4], 7, RUSSIAN, "ru"), "ru", False, "[а-я]{4}"),
        (([0, 4], 7, RUSSIAN, "ru"), "ru", True, "^[ -~]+$"),
    ],
)
def test_segments_are_transformers_own(whisper, own, monkeypatch, recording, language, translate, holds):
    monkeypatch.setattr("nbkit.tasks.speech.timing._SILENCE", 10**6)
    (model, processor), (audio, _) = own, placed(*recording)
    whole = {"truncation": False, "padding": "longest"} if audio.duration_s > 30 else {}
    inputs = processor(
        np.array(audio.samples), sampling_rate=16_000, return_attention_mask=True, return_tensors="pt", **whole
    )
    task = "translate" if translate else "transcribe"
    made = model.generate(**inputs, return_timestamps=True, return_segments=True, language=language, task=task)
    heard = whisper.transcribe(audio, language=language, translate=translate, timestamps=True)
    assert re.search(holds, heard.text)
    for segment, expected in zip(heard.segments, made["segments"][0], strict=True):
        assert segment.text == processor.decode(expected["tokens"], skip_special_tokens=True).strip()
        assert heard.text[segment.offset :].startswith(segment.text)
        assert segment.start_s == pytest.approx(float(expected["start"]))
        assert segment.end_s == pytest.approx(min(float(expected["end"]), audio.duration_s))


@pytest.mark.parametrize("recording", [([10, 20], 26), ([5, 28.6, 100], 110)])
def test_segments_are_where_the_speech_is(whisper, recording):
    audio, times = placed(*recording)
    segments = whisper.transcribe(audio, language="en", timestamps=True).segments
    assert np.array([(each.start_s, each.end_s) for each in segments]) == pytest.approx(np.array(times), abs=1)
    for segment, text in zip(segments, STORY, strict=False):
        assert Levenshtein.distance(words(segment.text), words(text)) <= 1


@pytest.mark.parametrize("count", [100, 32_000])
def test_silence_has_no_segments(whisper, count):
    assert whisper.transcribe(np.zeros(count), rate=16_000, language="en", timestamps=True).segments == []


def test_a_window_that_only_seemed_silent_keeps_its_whole_phrases(whisper, story, monkeypatch):
    monkeypatch.setattr("nbkit.engines.transformers.whisper._NO_SPEECH", -1.0)
    text = whisper.transcribe(story, language="English").text
    assert Levenshtein.normalized_distance(words(text), words(" ".join(STORY))) < 0.1


def test_a_spectrogram_in_pieces_is_the_whole_one(own, story, monkeypatch):
    extractor = own[1].feature_extractor
    samples = story.samples[:-77] * np.linspace(1, 0.01, len(story.samples) - 77, dtype=np.float32)
    monkeypatch.setattr(whisper_audio, "_PIECE_FRAMES", 710)
    whole = extractor(samples, sampling_rate=16_000, truncation=False, padding="longest")["input_features"][0]
    np.testing.assert_allclose(whisper_audio.spectrogram(extractor, samples, lambda: True), whole, atol=1e-4)


def test_language_translation_and_a_limit(whisper):
    short = whisper.transcribe(spoken(SENTENCE), rate=RATE, language="fr", translate=True, max_tokens=3, top_logprobs=0)
    assert short.prompt == "<|startoftranscript|><|fr|><|translate|><|notimestamps|>"
    assert (len(short.tokens), short.stop_reason, short.tokens[0].top) == (3, "length", [])
    assert short.profile.real_time_factor is None


@pytest.mark.parametrize("loudness", [0, 0.002, 0.1])
def test_silence_and_noise_give_no_words(whisper, loudness):
    heard = whisper.transcribe(np.random.default_rng(0).normal(0, loudness, 32_000), rate=16_000, language="en")
    assert (heard.text, heard.stop_reason, heard.notes) == ("", "eos", ("The model hears no speech.",))


@pytest.mark.parametrize(("before", "start_s", "loudness"), [([], 28.5, 0), ([SENTENCE], 58, 0.001)])
def test_speech_after_a_long_pause_is_heard_once_at_a_window_s_end(whisper, before, start_s, loudness):
    lead = np.random.default_rng(0).normal(0, loudness, int(start_s * RATE))
    for said in map(spoken, before):
        lead[: len(said)] = said
    heard = whisper.transcribe(np.concatenate([lead, spoken(SENTENCE)]), rate=RATE, language="en")
    assert words(heard.text) == words(" ".join([*before, SENTENCE]))


def test_leaving_a_stream_keeps_the_text_so_far(whisper, story):
    stream = whisper.stream(story, language="en")
    for _ in stream:
        break
    assert stream.result().stop_reason == "user"
    assert words(stream.result().text)[:3] == words(STORY[0])[:3]
    assert "stars" not in stream.result().text


def test_the_result_shows_and_is_plain_data(said, tmp_path):
    html = said.heatmap().html
    assert html.count("<audio controls src='data:audio/") == 1
    assert html.count("<i title>") == len(said.tokens)
    assert "real-time factor" in html
    assert pickle.loads(pickle.dumps(said)) == said
    said.save(tmp_path / "said.json")
    loaded = nbkit.Generation.load(tmp_path / "said.json")
    assert (loaded.tokens, loaded.profile) == (said.tokens, said.profile)
    np.testing.assert_allclose(loaded.audio[0].samples, said.audio[0].samples.clip(-1, 1), atol=1e-4)


def test_a_model_in_memory_is_used_and_let_go(own, said, sentence):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dropout=0.5).train()
    with nbkit.load(model, tokenizer=own[1]) as adopted:
        assert adopted.transcribe(sentence).text == said.text
    assert model.training
    held, model = weakref.ref(model), None
    gc.collect()
    assert held() is None
    with pytest.raises(nbkit.NbkitError, match="closed"):
        adopted.transcribe(sentence)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "Frensh"}, "Did you mean french"),
        ({"language": ""}, "no language"),
        ({"temperature": 1}, "no option called temperature"),
        ({"max_tokens": 0}, "max_tokens must be"),
    ],
)
def test_bad_options_are_refused(whisper, sentence, options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        whisper.transcribe(sentence, **options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (WHISPER, {"backend": "llama_cpp"}, "runs on transformers, not on llama_cpp"),
        (WHISPER, {"n_ctx": 64}, "has no n_ctx"),
        (WHISPER, {"task": "embed"}, "not a model of text alone"),
        ("sentence-transformers/all-MiniLM-L6-v2", {"task": "transcribe"}, "this is a bert model"),
    ],
)
def test_what_cannot_transcribe_is_refused(source, options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        nbkit.load(source, **options)
