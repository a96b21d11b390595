"""The `gemma_cpp` backend. It has run against gemma.cpp's commit 3ed403e, with random weights.

Its module streams only greedy answers to text, and samples only whole batches.
"""

from __future__ import annotations

import importlib.util
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbkit.core import machine
from nbkit.core.config import GenerationConfig, ModelConfig, is_greedy
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Part, text_of
from nbkit.core.options import derive
from nbkit.core.progress import Progress, report
from nbkit.core.tokens import StopReason
from nbkit.decoding.control_tokens import refuse_forged
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.sampler import NO_TOKEN_LEFT
from nbkit.engines.backend import Backend, Capabilities, Report, Request
from nbkit.engines.gemmacpp.process import HOW_TO_INSTALL, N_CTX, GemmaProcess
from nbkit.engines.gemmacpp.weights import find_weights
from nbkit.sources.source import Source

_CONTROL = re.compile(r"<(?:(?:start|end)_of_(?:turn|image)|image_soft_token|bos|eos|pad|mask|unused\d+)>")


@dataclass(eq=False)
class _Queued:
    prompt: str
    settings: dict[str, Any]
    answer: tuple[str, bool] | None = None


class GemmaCpp(Backend):
    capabilities = Capabilities(logprobs=True, token_ids=True, images=None, options=frozenset({"top_k", "accept"}))
    concurrency = 16  # so that sampled requests can gather into a batch

    def __init__(self, source: Source, config: ModelConfig) -> None:
        weights = find_weights(source)
        if config.check_memory:
            machine.require_memory(weights.path.stat().st_size, 0, machine.available_memory(), "use smaller weights")
        given = {key: str(each) if isinstance(each, Path) else each for key, each in (config.engine_args or {}).items()}
        arguments = {
            "tokenizer_path": given.get("tokenizer_path") or weights.tokenizer_path(),
            "weights_path": str(weights.path),
            "max_threads": config.n_threads or machine.cpu_count(),
        }
        report(Progress("Loading the model"))
        self._process = GemmaProcess(arguments | given)
        try:
            self._process.request("measure")
            measured = self._process.receive()
        except BaseException:
            self.close()
            raise
        self._template_tokens, self._vocabulary_size = measured["template_tokens"], measured["vocabulary_size"]
        self._image_side = weights.image_side or 0
        self.capabilities = replace(self.capabilities, images=bool(self._image_side))
        self._lock = threading.Lock()
        self._queue: list[_Queued] = []
        self._batch: list[_Queued] = []
        self.info = ModelInfo(
            source=source.name, backend="gemma_cpp", device="cpu", n_ctx=N_CTX, revision=source.revision
        )

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """Unless sampling is asked for, the answer is greedy, since only that streams.

        gemma.cpp divides by the temperature after the exponential, where it cancels out.
        """
        temperature = config.temperature if "temperature" in asked else None
        if temperature not in (None, 0, 1) and config.top_k != 1:
            raise InputError(
                f"gemma.cpp would sample at 1, whatever the temperature, so it cannot honour {temperature:g}. "
                "Set temperature to 0 or 1, or use another backend."
            )
        greedy = config.temperature == 0 or not {"temperature", "top_k"} & set(asked)
        config = derive(super().settle(config, set(asked) - {"temperature"}), temperature=temperature)
        if greedy:
            return derive(config, top_k=1)
        if not is_greedy(config) and (config.accept or config.stop_ids or not config.top_k):
            raise InputError(
                "gemma.cpp samples only with a top_k, and without accept or stop ids. Set temperature to 0."
            )
        return config

    def stream(self, request: Request) -> Iterator[Step | Report]:
        if len(request.messages) != 1 or request.messages[0]["role"] != "user":
            raise self.cannot("take more than one user message")
        refuse_forged(request.messages, False, _CONTROL.findall, "gemma.cpp")
        prompt, config = request.messages[0]["content"], request.config
        if not isinstance(prompt, str):
            yield from self._describe(prompt, request)
            return
        prompt = str(prompt)  # a subclass would make the child import nbkit
        if self._template_tokens > 1:  # a base model gets only a start token
            yield Report(prompt=f"<start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model\n")
        yield from self._greedy(prompt, config) if is_greedy(config) else self._sampled(prompt, request)

    def close(self) -> None:
        self._process.close()

    def _greedy(self, prompt: str, config: GenerationConfig) -> Iterator[Step | Report]:
        accept, process = config.accept, self._process
        count, end, wanted = 0, None, True
        with self._lock:
            try:
                process.request("stream", prompt=prompt, max_tokens=config.max_tokens, filtered=accept is not None)
                while "done" not in (message := process.receive()):
                    if accept and "ask" in message:
                        allowed = bytes(bool(accept(token)) for token in range(self._vocabulary_size))
                        if not any(allowed):  # gemma.cpp would crash
                            raise InputError(NO_TOKEN_LEFT)
                        process.send(allowed)
                        continue
                    try:
                        if not count:
                            yield Report(prompt_tokens=message["prompt_tokens"])
                        if message["ends"]:
                            end = Step(**message["step"])
                        else:
                            count += 1
                            yield Step(**message["step"])
                    except GeneratorExit:
                        wanted = False
                    process.send(wanted and end is None)
            except BaseException:
                process.reset()  # it is in the middle of an exchange
                raise
        if wanted:
            yield _ending(end, count, config)

    def _describe(self, parts: list[Part], request: Request) -> Iterator[Step | Report]:
        from PIL.Image import Resampling

        config, images = request.config, [part["image"] for part in parts if part["type"] == "image"]
        if len(images) > 1 or not is_greedy(config) or config.accept:
            raise InputError("gemma.cpp takes one image, greedily, without accept. Leave the rest out.")
        # As PaliGemma was trained. The module would leave out the line break, and swap an image's width and height.
        prompt, side = f"{text_of(parts)}\n", self._image_side
        pixels = images[0].resize((side, side), Resampling.BICUBIC).tobytes()
        with self._lock:
            working = [True]
            try:
                self._process.request("describe", prompt=prompt, max_tokens=config.max_tokens, side=side, pixels=pixels)
                request.when_done(lambda: self._process.reset() if working else None)  # nothing else stops it
                reply = self._process.receive()
            finally:
                working.clear()
        steps = [Step(**step) for step in reply["steps"]]
        end = steps.pop() if reply["ends"] else None
        note = "gemma.cpp answers about an image at once, with no probabilities."
        yield Report(prompt=prompt, note=note, paced=False)
        yield from steps
        yield _ending(end, len(steps), config)

    def _sampled(self, prompt: str, request: Request) -> Iterator[Step | Report]:
        """The request that gets the lock runs as one batch with queued requests that have the same settings."""
        config = request.config
        settings = {"max_tokens": config.max_tokens, "top_k": min(config.top_k or 1, self._vocabulary_size)}
        mine = _Queued(prompt, settings)
        self._queue.append(mine)
        request.when_done(lambda: self._withdraw(mine))
        with self._lock:
            if mine.answer is None and mine in self._queue:
                self._process.prepare("sample")  # others may join in the meantime
                batch = self._batch_with(mine)
                try:
                    self._run(batch)
                except NbkitError:
                    if batch == [mine] or mine not in self._queue:
                        raise
                    self._run([mine])  # the fault may have been another request's
        text, ended = mine.answer or ("", False)
        yield Report(note="gemma.cpp samples a whole answer at once, with no tokens or probabilities.", chunked=True)
        if "\ufffd" in text:
            yield Report(note="When it samples, gemma.cpp loses characters that take several tokens.")
        yield Step(piece=text.encode())
        # <eos> leaves no text, but an answer with fewer characters than it had room for tokens was not cut short.
        room = min(config.max_tokens, N_CTX - self._template_tokens - len(prompt.encode()))
        yield Report(stop_reason=StopReason.EOS if ended or len(text) < room else StopReason.LENGTH)

    def _batch_with(self, first: _Queued) -> list[_Queued]:
        """In a batch with more prompts than the longest has tokens, gemma.cpp misreads the shorter ones."""
        waiting = [each for each in list(self._queue) if each.settings == first.settings and each.answer is None]
        fewest_tokens = self._template_tokens + len(first.prompt.split())
        return [first, *(each for each in waiting if each is not first)][:fewest_tokens]

    def _run(self, batch: list[_Queued]) -> None:
        self._batch = batch
        try:
            self._process.request("sample", prompts=[each.prompt for each in batch], **batch[0].settings)
            self._abandon_if_unwanted()  # it may have been cancelled before it was sent
            reply = self._process.receive()
        finally:
            self._batch = []
        for each, answer in zip(batch, reply["answers"], strict=True):
            each.answer = answer

    def _withdraw(self, queued: _Queued) -> None:
        self._queue.remove(queued)
        self._abandon_if_unwanted()

    def _abandon_if_unwanted(self) -> None:
        """A batch cannot be stopped, so once nobody waits for it, its process is killed."""
        if (batch := self._batch) and not any(each in self._queue for each in batch):
            self._process.reset()


def status() -> str:
    found = importlib.util.find_spec("gemma")
    # The unrelated project of the same name is a package, not a single module.
    return "installed" if found and not found.submodule_search_locations else f"not installed. {HOW_TO_INSTALL}"


def _ending(end: Step | None, count: int, config: GenerationConfig) -> Report:
    limit = StopReason.LENGTH if count >= config.max_tokens else StopReason.CONTEXT
    return Report(stop_reason=StopReason.EOS if end else limit, end_token=end)
