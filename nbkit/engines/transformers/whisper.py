"""Greedy decoding with Whisper, window after window, by the rules of transformers' own `generate`."""

from __future__ import annotations

import inspect
import time
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from nbkit.core.audio import RATE
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.tokens import Alternative
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.logprobs import Measurement
from nbkit.engines.speech import SpeechRequest, Transcription
from nbkit.engines.transformers.loader import load_unwrapped
from nbkit.engines.transformers.ops import TorchOps
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary
from nbkit.engines.transformers.whisper_audio import spectrogram, until_late_pause
from nbkit.sources.source import Source

_FRAMES_PER_TIMESTAMP = 2
_NO_SPEECH, _MIN_MEAN_LOGPROB = 0.6, -1.0  # OpenAI's own thresholds
_SILENCE = 1e-4  # three steps of 16-bit audio


class Whisper:
    def __init__(self, source: Source, config: ModelConfig) -> None:
        processor = _processor(source)
        self._loaded = loaded = load_unwrapped(source, config, transformers.AutoModelForSpeechSeq2Seq)
        model, self.info, self.memory_bytes, self.close = loaded.model, loaded.info, loaded.memory_bytes, loaded.close
        if not hasattr(getattr(model, "generation_config", None), "no_timestamps_token_id"):
            raise LoadError(
                f"{source.name} has no generation config that names Whisper's special tokens. "
                "Copy generation_config.json from the model that it was tuned from."
            )
        self._rules: Any = model.generation_config
        self._extractor = processor.feature_extractor
        self._vocabulary = TokenizerVocabulary(processor.tokenizer, model.config.vocab_size, frozenset())
        self._first_timestamp: int = self._rules.no_timestamps_token_id + 1
        self._frame_s = self._extractor.hop_length / RATE
        self._ops = TorchOps(self._loaded.device)
        self._cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        languages = getattr(self._rules, "lang_to_id", {}) if getattr(self._rules, "is_multilingual", True) else {}
        self._languages: dict[str, int] = {name.strip("<|>"): token for name, token in languages.items()}

    def language_code(self, language: str | None, translate: bool) -> str | None:
        """The code of the language that was asked for, or that the model was tuned for."""
        tuned = getattr(self._rules, "language", None)
        if (asked := language if language is not None else tuned) is not None:
            name = asked.lower().strip("<|>")
            asked = TO_LANGUAGE_CODE.get(name, name.replace("_", "-").partition("-")[0])
        if not self._languages:
            if translate or asked not in (None, "en"):
                raise InputError("This model knows only English. Leave out language and translate, or load another.")
        elif asked is not None and asked not in self._languages:
            hint = did_you_mean(name, TO_LANGUAGE_CODE) or ' Pass a name like "French", or a code like "fr".'
            raise InputError(f"This model has no language {name[:40]!r}.{hint}")
        return asked

    def transcribe(self, request: SpeechRequest, output: Transcription) -> Step | None:
        with self._loaded.running():
            started, audio, size = time.perf_counter(), request.audio, self._extractor.nb_max_frames
            features = torch.from_numpy(spectrogram(self._extractor, audio.samples, lambda: not output.done))
            windowed = features.shape[1] > size  # then timestamps mark the ends of phrases
            model, hop, seek, end = self._loaded.model, self._extractor.hop_length, 0, None
            frames = features.shape[1] if windowed else max(1, len(audio.samples) // hop)  # without the padding
            while seek < frames and not output.done:
                samples = audio.samples[seek * hop : (seek + size) * hop]
                if seek + size < features.shape[1]:
                    samples = until_late_pause(samples)
                length = len(samples) // hop if windowed else size
                window = features[None, :, seek : seek + length]
                padded = torch.nn.functional.pad(window, (0, size - window.shape[2]))
                encoded = model.get_encoder()(padded.to(model.device, model.dtype))
                if not seek:
                    prompt = self._prompt(encoded, request, output, windowed)
                    text = b"".join(map(self._vocabulary.piece, prompt)).decode()
                    output.begin(text, prompt, time.perf_counter() - started, windowed=windowed)
                inaudible = bool(np.abs(samples).max() < _SILENCE)
                span = range(seek, seek + length)
                resume, end = self._decode_window(encoded, prompt, span, inaudible, request.top_logprobs, output)
                seek += min(resume or length, length)
                output.position_s = min(seek * self._frame_s, audio.duration_s)
            return end

    def _prompt(self, encoded: Any, request: SpeechRequest, output: Transcription, windowed: bool) -> list[int]:
        ids = [self._rules.decoder_start_token_id]
        if self._languages:
            if (code := request.language) is None:
                shares = self._logits(encoded, ids, None)[0][0, list(self._languages.values())].softmax(0)
                code = list(self._languages)[int(shares.argmax())]
                output.notes.append(f"Detected {LANGUAGES.get(code, code).title()} ({float(shares.max()):.0%}).")
            ids += [self._languages[code], self._rules.task_to_id["translate" if request.translate else "transcribe"]]
        return ids if windowed or request.timestamps else [*ids, self._rules.no_timestamps_token_id]

    def _decode_window(
        self, encoded: Any, prompt: list[int], span: range, inaudible: bool, top_logprobs: int, output: Transcription
    ) -> tuple[int | None, Step | None]:
        """Returns the frame of `span` at which to resume, if the window cuts a phrase, and the window's end token."""
        timestamps = prompt[-1] != self._rules.no_timestamps_token_id
        filters = self._filters(len(prompt), timestamps)
        logits, cache = self._logits(encoded, prompt, None)
        no_speech = logits[0].softmax(0)[self._rules.no_timestamps_token_id - 1]  # that id is <|nospeech|>
        output.maybe_silent = inaudible or bool(no_speech > _NO_SPEECH)
        ids: list[int] = []
        logprobs, end = [], None
        while not output.done:
            chosen = filters(torch.tensor([prompt + ids], device=self._loaded.device), logits[-1:])[0].argmax()
            step = Measurement(self._ops, logits[-1], chosen, top_logprobs).step(self._vocabulary)
            step = replace(step, top=[self._with_timestamp_text(other) for other in step.top])
            if step.id in self._vocabulary.end_ids:
                end = step
                break
            ids.append(int(chosen))
            if ids[-1] < self._rules.eos_token_id:  # text, not a special token
                output.add_pending(step)
                logprobs.append(step.logprob or 0)
            if not timestamps:
                output.end_phrase()
            elif self._phrase_ends(ids[-2:]):
                output.end_phrase(times_s := self._last_phrase_s(ids[:-1], span))
                output.position_s = times_s[1]
            if len(prompt) + len(ids) == self._loaded.model.config.max_target_positions:
                break
            logits, cache = self._logits(encoded, ids[-1:], cache)
        silent = output.maybe_silent and (inaudible or not logprobs or fmean(logprobs) < _MIN_MEAN_LOGPROB)
        resume = self._resume_at(ids) if timestamps and not silent else None
        if resume is None:
            output.end_phrase(self._last_phrase_s(ids, span) if timestamps else None)
        output.end_window(span.start * self._frame_s, silent=silent, context_full=end is None and resume is None)
        return resume, end

    def _logits(self, encoded: Any, ids: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        given = torch.tensor([ids], device=self._loaded.device)
        outputs = self._loaded.model(
            encoder_outputs=encoded, decoder_input_ids=given, use_cache=True, return_dict=True, **{self._cache: cache}
        )
        return outputs.logits[0].float(), getattr(outputs, self._cache)

    def _filters(self, begin: int, timestamps: bool) -> Any:
        rules = self._rules
        device, filters = str(self._loaded.device), transformers.LogitsProcessorList()
        if rules.begin_suppress_tokens:
            filters.append(
                transformers.SuppressTokensAtBeginLogitsProcessor(rules.begin_suppress_tokens, begin, device)
            )
        if rules.suppress_tokens:
            filters.append(transformers.SuppressTokensLogitsProcessor(rules.suppress_tokens, device))
        if timestamps:
            filters.append(transformers.WhisperTimeStampLogitsProcessor(rules, begin))
        return filters

    def _with_timestamp_text(self, other: Alternative) -> Alternative:
        """The tokenizer decodes a timestamp as nothing."""
        if other.id is None or other.id < self._first_timestamp:
            return other
        return replace(other, text=f"<|{self._frame(other.id) * self._frame_s:.2f}|>")

    def _phrase_ends(self, pair: list[int]) -> bool:
        return len(pair) == 2 and min(pair) >= self._first_timestamp

    def _frame(self, timestamp: int) -> int:
        return (timestamp - self._first_timestamp) * _FRAMES_PER_TIMESTAMP

    def _last_phrase_s(self, ids: list[int], span: range) -> tuple[float, float]:
        """When the last phrase begins and ends. One that the model left open lasts to the window's end."""
        marks = [min(span.start + self._frame(each), span.stop) for each in ids if each >= self._first_timestamp]
        closed = len(marks) > 1 and ids[-1] >= self._first_timestamp
        start, end = marks[-2:] if closed else (marks[-1] if marks else span.start, span.stop)
        return start * self._frame_s, end * self._frame_s

    def _resume_at(self, ids: list[int]) -> int | None:
        """The frame where the last whole phrase ends, if speech runs on past the window."""
        ends = [ids[place] for place in range(len(ids)) if self._phrase_ends(ids[place : place + 2])]
        closed = len(ids) > 1 and ids[-2] < self._first_timestamp <= ids[-1]
        return self._frame(ends[-1]) if ends and not closed else None


def _processor(source: Source) -> Any:
    if (family := source.settings().get("model_type")) != "whisper":
        raise LoadError(f"nbkit transcribes with Whisper, and this is a {family} model. Try openai/whisper-base.")
    if source.model is not None:
        if not hasattr(source.tokenizer, "feature_extractor"):
            raise InputError("Whisper needs its feature extractor too. Pass its WhisperProcessor as tokenizer.")
        return source.tokenizer
    if not any((source.folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        raise LoadError(f"{source.name} has no preprocessor_config.json. Save its WhisperProcessor there too.")
    return transformers.WhisperProcessor.from_pretrained(source.folder)
