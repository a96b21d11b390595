"""The `gemma_cpp` backend. Written from gemma.cpp's source of October 2025, and not yet run against it.

Its module streams only greedy answers to text, and samples only whole batches.
"""

from __future__ import annotations

import base64
import importlib.util
import math
import re
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbkit.backends.base import Backend, Capabilities, Report, Request
from nbkit.backends.gemmacpp.process import HOW_TO_INSTALL, N_CTX, GemmaProcess
from nbkit.backends.runner import BackendRunner, Runner
from nbkit.backends.sources import Source
from nbkit.backends.weights import refuse_pointer
from nbkit.core import machine
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.parts import Part, text_of
from nbkit.core.progress import Progress, report
from nbkit.core.tokens import StopReason
from nbkit.decoding.control_tokens import refuse_forged
from nbkit.decoding.transcript import Step

_CONTROL = re.compile(r"<(?:(?:start|end)_of_(?:turn|image)|image_soft_token|bos|eos|pad|mask|unused\d+)>")


@dataclass(eq=False)
class _Waiting:
    prompt: str
    settings: dict[str, Any]
    answer: tuple[str, bool] | None = None


class GemmaCpp(Backend):
    capabilities = Capabilities(logprobs=True, token_ids=True, images=None, options=frozenset({"top_k", "accept"}))
    concurrency = 16  # so that sampled requests can gather into a batch

    def __init__(self, source: Source, config: ModelConfig) -> None:
        weights = _weights(source)
        if config.check_memory:
            machine.require_memory(weights.stat().st_size, 0, machine.available_memory(), "use smaller weights")
        tokenizers = [*weights.parent.glob("*.spm"), *weights.parent.glob("*tokenizer.model")]
        arguments = {
            "tokenizer_path": str(tokenizers[0]) if tokenizers else "",  # newer weights hold their tokenizer
            "weights_path": str(weights),
            "max_threads": config.n_threads or machine.cpu_count(),
            **(config.engine_args or {}),
        }
        report(Progress("Loading the model"))
        self._process = GemmaProcess(arguments)
        self._turn = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._sampling: list[_Waiting] = []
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
        config = replace(super().settle(config, set(asked) - {"temperature"}), temperature=temperature)
        if greedy:
            return replace(config, top_k=1)
        if _samples(config) and (config.accept or config.stop_ids or not config.top_k):
            raise InputError(
                "gemma.cpp samples only with a top_k, and without accept or stop ids. Set temperature to 0."
            )
        return config

    def stream(self, request: Request) -> Iterator[Step | Report]:
        if len(request.messages) != 1 or request.messages[0]["role"] != "user":
            raise self.cannot("take more than one user message")
        refuse_forged(request.messages, False, _CONTROL.findall, "gemma.cpp")
        prompt = request.messages[0]["content"]
        if not isinstance(prompt, str):
            yield from self._about_image(prompt, request)
            return
        yield Report(prompt=f"<start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model\n")
        yield from self._sampled(prompt, request) if _samples(request.config) else self._greedy(prompt, request.config)

    def close(self) -> None:
        self._process.close()

    def _greedy(self, prompt: str, config: GenerationConfig) -> Iterator[Step | Report]:
        accept, process = config.accept, self._process
        if accept:
            yield Report(note="Under accept, gemma.cpp does not give a token's true probability.")
        count, end, wanted = 0, None, True
        with self._turn:
            try:
                process.order(prompt=prompt, max_tokens=config.max_tokens, filtered=accept is not None)
                while "done" not in (message := process.receive()):
                    if accept and "ask" in message:
                        process.send("".join("01"[bool(accept(token))] for token in range(*message["ask"])))
                        continue
                    chance = message["probability"]
                    known: dict[str, Any] = (
                        {} if accept else {"logprob": math.log(chance) if chance else -math.inf, "rank": 1}
                    )
                    step = Step(id=message["id"], piece=message["text"].encode(), **known)
                    if message["ends"]:
                        end = step
                    else:
                        count += 1
                        try:
                            yield step
                        except GeneratorExit:
                            wanted = False
                    process.send(wanted and end is None)
            except BaseException:
                process.reset()  # it is in the middle of an exchange
                raise
        if wanted:
            limit = StopReason.LENGTH if count >= config.max_tokens else StopReason.CONTEXT
            yield Report(stop_reason=StopReason.EOS if end else limit, end_token=end)

    def _about_image(self, parts: list[Part], request: Request) -> Iterator[Step | Report]:
        config, images = request.config, [part["image"] for part in parts if part["type"] == "image"]
        if len(images) > 1 or _samples(config) or config.accept or config.stop_ids:
            raise InputError("gemma.cpp takes one image, greedily, without accept or stop ids. Leave the rest out.")
        picture = {"size": images[0].size, "pixels": base64.b64encode(images[0].tobytes()).decode()}
        with self._turn:
            working = [True]
            try:
                self._process.order(prompt=text_of(parts), max_tokens=config.max_tokens, **picture)
                request.when_done(lambda: self._process.reset() if working else None)  # nothing else stops it
                reply = self._process.receive()
            finally:
                working.clear()
                self._process.reset()  # or the image would be part of every later prompt
        if "refused" in reply:
            raise InputError(f"gemma.cpp takes no image with these weights ({reply['refused']}). Load ones that see.")
        yield Report(note="gemma.cpp answers about an image at once, with no tokens or probabilities.", chunked=True)
        yield Step(piece=reply["text"].encode())
        yield Report(stop_reason=StopReason.EOS if reply["ended"] else StopReason.LENGTH)

    def _sampled(self, prompt: str, request: Request) -> Iterator[Step | Report]:
        """Whoever gets the turn takes along every waiting request that has the same settings."""
        config = request.config
        settings = {"max_tokens": config.max_tokens, "temperature": 1.0, "top_k": config.top_k}
        mine = _Waiting(prompt, settings)
        self._waiting.append(mine)
        request.when_done(lambda: self._withdraw(mine))
        with self._turn:
            batch = [each for each in list(self._waiting) if each.settings == settings and each.answer is None]
            if mine in batch:
                try:
                    self._run(batch)
                except NbkitError:
                    if batch == [mine] or mine not in self._waiting:
                        raise
                    self._run([mine])  # the fault may have been another request's
        text, ended = mine.answer or ("", False)
        yield Report(note="gemma.cpp samples a whole answer at once, with no tokens or probabilities.", chunked=True)
        yield Step(piece=text.encode())
        yield Report(stop_reason=StopReason.EOS if ended else StopReason.LENGTH)

    def _run(self, batch: list[_Waiting]) -> None:
        self._sampling = batch
        try:
            self._process.order(prompts=[each.prompt for each in batch], **batch[0].settings)
            self._abandon_if_unwanted()  # it may have been cancelled before it was sent
            reply = self._process.receive()
        finally:
            self._sampling = []
        for each, text, ended in zip(batch, reply["texts"], reply["ended"], strict=True):
            each.answer = text, ended

    def _withdraw(self, waiting: _Waiting) -> None:
        self._waiting.remove(waiting)
        self._abandon_if_unwanted()

    def _abandon_if_unwanted(self) -> None:
        """A batch cannot be stopped, so once nobody waits for it, its process is killed."""
        if (batch := self._sampling) and not any(each in self._waiting for each in batch):
            self._process.reset()


DECLARED = {"gemma_cpp": GemmaCpp.capabilities}


def status() -> str:
    found = importlib.util.find_spec("gemma")
    # The unrelated project of the same name is a package, not a single module.
    return "installed" if found and not found.submodule_search_locations else f"not installed. {HOW_TO_INSTALL}"


def open_backend(source: Source, config: ModelConfig) -> Runner:
    started = time.perf_counter()
    return BackendRunner(GemmaCpp(source, config), time.perf_counter() - started)


def _samples(config: GenerationConfig) -> bool:
    return config.temperature != 0 and config.top_k != 1


def _weights(source: Source) -> Path:
    if source.path is not None and source.path.is_file():
        refuse_pointer(source.path)
        return source.path
    found: list[str] = []
    for names in source.listings():
        found = [name for name in names if name.endswith(".sbs") and (source.variant or "") in name]
        if len(found) == 1:
            return source.fetch([*(name for name in names if name.endswith(".spm")), *found]) / found[0]
    choices = f"Name one after a colon: {', '.join(found)}" if found else "Name gemma.cpp's own weights"
    raise LoadError(f"{source.name} holds {len(found)} .sbs files. {choices}.")
