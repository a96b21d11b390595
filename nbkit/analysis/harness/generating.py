"""Running the harness's generation requests: its keywords as nbkit's options, and the text that it expects back."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from lm_eval.models.utils import normalize_gen_kwargs

from nbkit.core import progress
from nbkit.core.config import DRAW_OPTIONS, GenerationConfig, SamplerConfig, is_greedy
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt
from nbkit.core.options import derive, options_of
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.prompt_tree import in_one_tree
from nbkit.decoding.prompts import PromptEncoder
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.runner import Runner
from nbkit.models.client import LLMClient
from nbkit.models.window import job_window
from nbkit.results.generation import Generation, reply_format

_IDLE = {"num_return_sequences": 1, "use_cache": True, "skip_special_tokens": True}
_USUAL_TOP_K = 50  # transformers' default


def config_of(client: LLMClient, gen_kwargs: dict[str, Any], more: dict[str, Any]) -> GenerationConfig:
    """As in transformers, what the task leaves open is taken from the model's generation config."""
    given = dict(normalize_gen_kwargs(gen_kwargs))
    samples = given.pop("do_sample")
    options = {
        "stop": [stop for stop in given.pop("until") if stop],
        "max_tokens": given.pop("max_gen_toks"),
        "temperature": given.pop("temperature", 1.0 if samples else 0.0),
    }
    if "min_new_tokens" in given:
        options["min_tokens"] = given.pop("min_new_tokens")
    if (beams := given.pop("num_beams", None)) is not None or samples:
        options["beams"] = None if beams == 1 else beams
    if given.get("top_k") == -1:  # vLLM's word for off
        given["top_k"] = 0
    given = {name: value for name, value in given.items() if value is not None and (name, value) not in _IDLE.items()}
    if unknown := given.keys() - options_of(GenerationConfig).keys():
        raise InputError(
            f"The task's generation_kwargs set {min(unknown)}, which nbkit has no option for. "
            f'Pass gen_kwargs={{"{min(unknown)}": None}} to simple_evaluate to run without it.'
        )
    declared = options_of(SamplerConfig)
    base = client.runner().recommended or SamplerConfig(**{name: declared[name].off for name in DRAW_OPTIONS})
    base = derive(base, top_k=base.top_k or _USUAL_TOP_K)
    return client.check_options({"top_logprobs": 0, **more, **options, **given}, base, preferred=True)


def generate(
    client: LLMClient, requests: Sequence[tuple[Prompt, GenerationConfig]], keep: Callable[[int, Generation], None]
) -> None:
    """`keep` gets each index and its answer as soon as that is known. Prompts that begin alike run together."""
    done, total, seeded = 0, len(requests), "seed" in client.capabilities.options
    # The harness seeds `random`, so a run that samples repeats.
    configs = [
        derive(config, seed=random.getrandbits(31))
        if seeded and config.seed is None and not is_greedy(config)
        else config
        for _, config in requests
    ]

    def ended(index: int, job: GenerationJob) -> None:
        nonlocal done
        if job.error or job.stop_reason is StopReason.USER:
            raise job.error or InputError("The model was closed while it was answering. Load it again.")
        keep(index, job.result())
        done += 1

    def tick() -> None:
        progress.report(progress.Progress(f"Generating ({done:,} of {total:,} done)", done, total))

    with job_window(tick=tick) as jobs:
        for index, prompt in jobs.paced(_in_order(client.runner(), [prompt for prompt, _ in requests]).items()):
            jobs.add(client.submit(prompt, configs[index]), partial(ended, index))


def _in_order(runner: Runner, prompts: Sequence[Prompt]) -> Mapping[int, Prompt]:
    if runner.encoder is None:
        return dict(enumerate(prompts))
    chunk, cells = (runner.chunk, runner.tree_limits()[0]) if isinstance(runner, EngineRunner) else (0, 0)
    return in_one_tree(cast(Sequence[tuple[int, ...]], prompts), chunk, cells)


def answer_text(gen: Generation, encoder: PromptEncoder | None, special: frozenset[int]) -> str:
    """What follows any thought, as a tokenizer decodes it: with no special tokens, nor SentencePiece's first space."""
    if encoder is None or (answer := reply_format(gen).split(gen.text).answer) is None:
        return gen.answer
    text = "".join(
        token.text[max(0, answer.start - token.offset) : max(0, answer.stop - token.offset)]
        for token in gen.tokens
        if token.id not in special
    )
    return text.removeprefix(" ") if encoder.adds_space else text
