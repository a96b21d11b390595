"""The `gemma_cpp` backend. Written from gemma.cpp's source of October 2025, and not yet run against it.

Its module streams only greedy answers to text, and samples only whole batches.
"""

from __future__ import annotations

import importlib.util
import math
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbkit.core import machine
from nbkit.core.config import GenerationConfig, ModelConfig, is_greedy
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Part, text_of
from nbkit.core.options import derive
from nbkit.core.progress import Progress, report
from nbkit.core.tokens import StopReason
from nbkit.decoding.control_tokens import refuse_forged
from nbkit.decoding.detokenizer import Step
from nbkit.engines.backend import Backend, Capabilities, Report, Request
from nbkit.engines.gemmacpp.process import HOW_TO_INSTALL, N_CTX, GemmaProcess
from nbkit.sources.source import Source
from nbkit.sources.weights import refuse_pointer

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
        weights = _weights(source)
        if config.check_memory:
            machine.require_memory(weights.stat().st_size, 0, machine.available_memory(), "use smaller weights")
        tokenizers = [*weights.parent.glob("*.spm"), *weights.parent.glob("*tokenizer.model")]
        given = {key: str(each) if isinstance(each, Path) else each for key, each in (config.engine_args or {}).items()}
        arguments = {
            "tokenizer_path": str(tokenizers[0]) if tokenizers else "",  # newer weights hold their tokenizer
            "weights_path": str(weights),
            "max_threads": config.n_threads or machine.cpu_count(),
        }
        report(Progress("Loading the model"))
        self._process = GemmaProcess(arguments | given)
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
        yield Report(prompt=f"<start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model\n")
        yield from self._greedy(prompt, config) if is_greedy(config) else self._sampled(prompt, request)

    def close(self) -> None:
        self._process.close()

    def _greedy(self, prompt: str, config: GenerationConfig) -> Iterator[Step | Report]:
        accept, process = config.accept, self._process
        if accept:
            yield Report(note="Under accept, gemma.cpp does not give a token's true probability.")
        count, end, wanted = 0, None, True
        with self._lock:
            try:
                process.request("stream", prompt=prompt, max_tokens=config.max_tokens, filtered=accept is not None)
                while "done" not in (message := process.receive()):
                    if accept and "ask" in message:
                        process.send([bool(accept(token)) for token in range(*message["ask"])])
                        continue
                    chance = message["probability"]
                    logprob, rank = (None, None) if accept else (math.log(chance) if chance else -math.inf, 1)
                    step = Step(id=message["id"], piece=message["text"].encode(), logprob=logprob, rank=rank)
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

    def _describe(self, parts: list[Part], request: Request) -> Iterator[Step | Report]:
        config, images = request.config, [part["image"] for part in parts if part["type"] == "image"]
        if len(images) > 1 or not is_greedy(config) or config.accept or config.stop_ids:
            raise InputError("gemma.cpp takes one image, greedily, without accept or stop ids. Leave the rest out.")
        picture = {"size": images[0].size, "pixels": images[0].tobytes()}
        with self._lock:
            working = [True]
            try:
                self._process.request("describe", prompt=str(text_of(parts)), max_tokens=config.max_tokens, **picture)
                request.when_done(lambda: self._process.reset() if working else None)  # nothing else stops it
                reply = self._process.receive()
            finally:
                working.clear()
                self._process.reset()  # or the image would be part of every later prompt
        if "refused" in reply:
            raise InputError(f"gemma.cpp takes no image with these weights ({reply['refused']}). Load ones that see.")
        yield from _whole_answer("answers about an image", *reply["answer"])

    def _sampled(self, prompt: str, request: Request) -> Iterator[Step | Report]:
        """The request that gets the lock runs as one batch with every queued request that has the same settings."""
        config = request.config
        settings = {"max_tokens": config.max_tokens, "top_k": config.top_k}
        mine = _Queued(prompt, settings)
        self._queue.append(mine)
        request.when_done(lambda: self._withdraw(mine))
        with self._lock:
            batch = [each for each in list(self._queue) if each.settings == settings and each.answer is None]
            if mine in batch:
                try:
                    self._run(batch)
                except NbkitError:
                    if batch == [mine] or mine not in self._queue:
                        raise
                    self._run([mine])  # the fault may have been another request's
        yield from _whole_answer("samples a whole answer", *(mine.answer or ("", False)))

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


def _whole_answer(doing: str, text: str, ended: bool) -> Iterator[Step | Report]:
    yield Report(note=f"gemma.cpp {doing} at once, with no tokens or probabilities.", chunked=True)
    yield Step(piece=text.encode())
    yield Report(stop_reason=StopReason.EOS if ended else StopReason.LENGTH)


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
