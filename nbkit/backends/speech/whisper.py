"""Greedy decoding with Whisper, window after window, by the rules of transformers' own `generate`."""

from __future__ import annotations

import inspect
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from nbkit.backends.hf.network import Network
from nbkit.backends.hf.ops import TorchOps
from nbkit.backends.peak import PeakMemory
from nbkit.backends.sources import Source
from nbkit.backends.speech.features import spectrogram
from nbkit.backends.speech.job import SpeechJob, SpeechOptions
from nbkit.backends.speech.pauses import until_late_pause
from nbkit.backends.tokenizer import TokenizerVocabulary
from nbkit.core.audio import RATE
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.tokens import Alternative, StopReason
from nbkit.decoding.distribution import Measurement
from nbkit.decoding.transcript import Step
from nbkit.results.views.player import clock

_FRAMES_A_TIMESTAMP = 2
_NO_SPEECH, _SURE_LOGPROB = 0.6, -1.0  # OpenAI's own thresholds
_SILENCE = 1e-4  # three steps of 16-bit audio


class Whisper:
    def __init__(self, source: Source, config: ModelConfig) -> None:
        processor = source.tokenizer or _processor(source)
        if not hasattr(processor, "feature_extractor"):
            raise InputError("Whisper needs its feature extractor too. Pass its WhisperProcessor as tokenizer.")
        self._network = Network(source, config, transformers.AutoModelForSpeechSeq2Seq)
        model, self.info = self._network.model, self._network.info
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
        self._ops = TorchOps(self._network.device)
        self._cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        languages = getattr(self._rules, "lang_to_id", {}) if getattr(self._rules, "is_multilingual", True) else {}
        self._languages: dict[str, int] = {name.strip("<|>"): token for name, token in languages.items()}

    def language(self, options: SpeechOptions) -> str | None:
        """The code of the language that was asked for, or that the model was tuned for. Any thread may ask."""
        tuned = getattr(self._rules, "language", None)
        if (asked := options.language if options.language is not None else tuned) is not None:
            name = asked.lower().strip("<|>")
            asked = TO_LANGUAGE_CODE.get(name, name.replace("_", "-").partition("-")[0])
        if not self._languages:
            if options.translate or asked not in (None, "en"):
                raise InputError("This model knows only English. Leave out language and translate, or load another.")
        elif asked is not None and asked not in self._languages:
            hint = did_you_mean(name, TO_LANGUAGE_CODE) or ' Pass a name like "French", or a code like "fr".'
            raise InputError(f"This model has no language {name[:40]!r}.{hint}")
        return asked

    def transcribe(self, job: SpeechJob) -> None:
        if job.done:
            return
        job.admitted = True
        with self._network.running(), PeakMemory(self._network.memory_bytes) as peak:
            end = self._windows(job, peak)
        if end:
            job.peak_memory_bytes = peak.bytes
            job.end_with(end, StopReason.EOS)

    def close(self) -> None:
        self._network.close()

    def _windows(self, job: SpeechJob, peak: PeakMemory) -> Step | None:
        """Returns the token that ended the last window, unless the job has ended already."""
        started, audio, size = time.perf_counter(), job.audio[0], self._extractor.nb_max_frames
        features = torch.from_numpy(spectrogram(self._extractor, audio.samples, lambda: not job.done))
        job.timed = features.shape[1] > size
        hop, seek, end = self._extractor.hop_length, 0, None
        while seek < features.shape[1] and not job.done:
            samples = audio.samples[seek * hop : (seek + size) * hop]
            if seek + size < features.shape[1]:
                samples = until_late_pause(samples)
            length = len(samples) // hop if job.timed else size
            window = features[None, :, seek : seek + length]
            padded = torch.nn.functional.pad(window, (0, size - window.shape[2]))
            model = self._network.model
            heard = model.get_encoder()(padded.to(self._network.device, model.dtype))
            if not seek:
                job.prompt_ids = self._prompt(heard, job)
                job.prompt = b"".join(map(self._vocabulary.piece, job.prompt_ids)).decode()
                job.prompt_time_s = time.perf_counter() - started
            ids, end = self._decode(heard, job, seek, silent=np.abs(samples).max() < _SILENCE)
            job.peak_memory_bytes = peak.bytes
            resume = self._resume_at(ids) if job.timed else None
            if resume is None:
                job.release()
            job.drop()
            if not job.done and end is None and resume is None:
                job.notes.append(f"From {clock(seek * self._frame_s)} it wrote until its context was full.")
            seek += min(resume or length, length)
            job.heard_s = min(seek * self._frame_s, audio.duration_s)
        if end is None:
            job.finish(StopReason.CONTEXT)
        return end

    def _prompt(self, heard: Any, job: SpeechJob) -> list[int]:
        ids = [self._rules.decoder_start_token_id]
        if self._languages:
            if (code := self.language(job.options)) is None:
                shares = self._logits(heard, ids, None)[0][0, list(self._languages.values())].softmax(0)
                code = list(self._languages)[int(shares.argmax())]
                job.notes.append(f"Detected {LANGUAGES.get(code, code).title()} ({float(shares.max()):.0%}).")
            ids += [
                self._languages[code],
                self._rules.task_to_id["translate" if job.options.translate else "transcribe"],
            ]
        return ids if job.timed else [*ids, self._rules.no_timestamps_token_id]

    def _decode(self, heard: Any, job: SpeechJob, seek: int, *, silent: bool) -> tuple[list[int], Step | None]:
        """One window's ids with their timestamps, and its end token."""
        prompt, device = job.prompt_ids or [], self._network.device
        filters = self._filters(len(prompt), job.timed)
        logits, cache = self._logits(heard, prompt, None)
        no_speech = logits[0].softmax(0)[self._rules.no_timestamps_token_id - 1]  # that id is <|nospeech|>
        job.doubting = silent or bool(no_speech > _NO_SPEECH)
        ids: list[int] = []
        end = None
        while not job.done:
            chosen = filters(torch.tensor([prompt + ids], device=device), logits[-1:])[0].argmax()
            step = Measurement(self._ops, logits[-1], chosen, job.config.top_logprobs).step(self._vocabulary)
            step = replace(step, top=[self._named(other) for other in step.top])
            if step.id in self._vocabulary.end_ids:
                end = step
                break
            ids.append(int(chosen))
            if ids[-1] < self._rules.eos_token_id:  # text, not a special token
                job.hold(step)
            if not job.timed:
                job.release()
            elif self._phrase_ends(ids[-2:]):
                job.release()
                job.heard_s = (seek + self._frame(ids[-1])) * self._frame_s
            if len(prompt) + len(ids) == self._network.model.config.max_target_positions:
                break
            logits, cache = self._logits(heard, ids[-1:], cache)
        if job.doubting and (silent or job.held_logprob() < _SURE_LOGPROB):
            job.drop()
            job.skipped_s.append(seek * self._frame_s)
            ids = []
        job.doubting = False
        return ids, end

    def _logits(self, heard: Any, ids: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        given = torch.tensor([ids], device=self._network.device)
        outputs = self._network.model(
            encoder_outputs=heard, decoder_input_ids=given, use_cache=True, return_dict=True, **{self._cache: cache}
        )
        return outputs.logits[0].float(), getattr(outputs, self._cache)

    def _filters(self, begin: int, timed: bool) -> Any:
        rules = self._rules
        device, filters = str(self._network.device), transformers.LogitsProcessorList()
        if rules.begin_suppress_tokens:
            filters.append(
                transformers.SuppressTokensAtBeginLogitsProcessor(rules.begin_suppress_tokens, begin, device)
            )
        if rules.suppress_tokens:
            filters.append(transformers.SuppressTokensLogitsProcessor(rules.suppress_tokens, device))
        if timed:
            filters.append(transformers.WhisperTimeStampLogitsProcessor(rules, begin))
        return filters

    def _named(self, other: Alternative) -> Alternative:
        """The tokenizer decodes a timestamp as nothing."""
        if other.id is None or other.id < self._first_timestamp:
            return other
        return replace(other, text=f"<|{self._frame(other.id) * self._frame_s:.2f}|>")

    def _phrase_ends(self, pair: list[int]) -> bool:
        return len(pair) == 2 and min(pair) >= self._first_timestamp

    def _frame(self, timestamp: int) -> int:
        return (timestamp - self._first_timestamp) * _FRAMES_A_TIMESTAMP

    def _resume_at(self, ids: list[int]) -> int | None:
        """The frame where the last whole phrase ends, if speech runs on past the window."""
        ends = [ids[place] for place in range(len(ids)) if self._phrase_ends(ids[place : place + 2])]
        closed = len(ids) > 1 and ids[-2] < self._first_timestamp <= ids[-1]
        return self._frame(ends[-1]) if ends and not closed else None


def _processor(source: Source) -> Any:
    if not any((source.folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        raise LoadError(f"{source.name} has no preprocessor_config.json. Save its WhisperProcessor there too.")
    return transformers.WhisperProcessor.from_pretrained(source.folder)
