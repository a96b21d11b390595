"""A loaded language model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbkit.core import checks, interrupts, progress
from nbkit.core.config import PROMPT_OPTIONS, SCORE_OPTIONS, GenerationConfig, SamplerConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import PromptLike, token_ids
from nbkit.core.options import build, options_of
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.engines.backend import Capabilities
from nbkit.engines.runner import Runner
from nbkit.media.parts import Opened
from nbkit.models.attribution.run import attribute
from nbkit.models.client import LLMClient
from nbkit.models.inside.methods import Inspectable
from nbkit.models.mapping.api import MapCall
from nbkit.models.mapping.template import TemplateLike
from nbkit.models.run import Run
from nbkit.models.sampling import sample
from nbkit.models.signatures import takes_fields_of
from nbkit.models.stats import Stats
from nbkit.models.stream import Stream, wait_for
from nbkit.models.window import job_window
from nbkit.results.attribution import Attribution
from nbkit.results.generation import Generation
from nbkit.results.samples import Samples
from nbkit.results.scores import Scores
from nbkit.views.live import LiveOutput, passing_progress

_QUIET_S = 1.0  # a batch shorter than this shows no progress


class LLM(Inspectable):
    """A language model, from `nbkit.load`. Any thread may call it, and requests that overlap are run as a batch.

    Attributes:
        info: What was loaded: the source, engine, device, precision and context length.
        recommended: The sampling that the model's makers recommend, if its files say. Pass it as `config` to use it.

    Examples:
        >>> answer = llm.generate("The capital of France is", raw=True, temperature=0, max_tokens=1)
        >>> answer.text, answer.tokens[0].rank
        (' Paris', 1)
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(LLMClient(runner))
        self.recommended: SamplerConfig | None = runner.recommended
        self._last_batch: list[GenerationJob] = []

    @property
    def capabilities(self) -> Capabilities:
        """What this model can do on its backend, and which keywords of `generate` it honours.

        Examples:
            >>> llm.capabilities.logprobs, llm.capabilities.images, "regex" in llm.capabilities.options
            (True, False, True)
        """
        return self._client.capabilities

    @property
    def last(self) -> Generation | None:
        """The latest answer, if it has ended. After an interrupt or an error, it holds the text so far.

        Examples:
            >>> _ = llm.generate("The capital of France is", raw=True, temperature=0, max_tokens=1)
            >>> llm.last.text
            ' Paris'
        """
        return self._client.last.result() if self._client.last and self._client.last.done else None

    @property
    def last_batch(self) -> list[Generation]:
        """The answers that the latest `generate_batch` had when it ended, even by an interrupt or an error.

        Examples:
            >>> _ = llm.generate_batch(["One,", "Two,"], raw=True, max_tokens=1)
            >>> [answer.prompt for answer in llm.last_batch]
            ['One,', 'Two,']
        """
        return [job.result() for job in self._last_batch if job.done]

    @property
    def last_samples(self) -> Samples | None:
        """The latest result of `sample`. After an interrupt, it holds the answers so far, finished or not.

        Examples:
            >>> _ = llm.sample("Name a colour.", n=3, max_tokens=2)
            >>> len(llm.last_samples)
            3
        """
        return self._client.last_samples

    @property
    def last_map(self) -> Any:
        """The latest table from `map`. After an interrupt or an error, it holds the rows that were finished.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France"]})
            >>> _ = llm.map(frame, "The capital of {{country}} is", raw=True, temperature=0, max_tokens=1)
            >>> llm.last_map["output"].str.strip().tolist()
            ['Paris']
        """
        return self._client.last_map

    @last_map.setter
    def last_map(self, frame: Any) -> None:
        self._client.last_map = frame

    @property
    def stats(self) -> Stats:
        """A snapshot of the requests that are running and waiting, the use of the KV cache, and the throughput.

        Examples:
            >>> _ = llm.generate("Hi", max_tokens=2)
            >>> llm.stats.running, llm.stats.waiting
            (0, 0)
        """
        return self._client.stats()

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def generate(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Generation:
        """Answer a prompt, and wait for the end. After an interrupt, `last` holds the text so far.

        Args:
            prompt: Text, a list of chat messages, a list of token ids, or a list of texts, images and sounds.
            images: One image or several, to go before the text of the last user message.
            config: A `SamplerConfig` or `GenerationConfig`. Keywords override it.

        Returns:
            The answer, with each token's probability and alternatives, and the timings.

        Examples:
            >>> llm.generate("The capital of France is", raw=True, temperature=0, max_tokens=1).text
            ' Paris'
            >>> llm.generate("What is the capital of France?", choices=["Paris", "Rome"]).text
            'Paris'
        """
        job = self._client.start_generating(prompt, options, config, images=images)
        wait_for(job)
        return job.result()

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def stream(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Stream:
        """Like `generate`, but gives each token as it arrives. Leaving the loop cancels the request.

        Args:
            prompt: Text, a list of chat messages, a list of token ids, or a list of texts, images and sounds.
            images: One image or several, to go before the text of the last user message.
            config: A `SamplerConfig` or `GenerationConfig`. Keywords override it.

        Returns:
            An iterator of `Token`. Its `result()` gives the `Generation`, and its `close()` cancels.

        Examples:
            >>> [token.text for token in llm.stream("1, 2, 3,", raw=True, temperature=0, max_tokens=3)]
            [' ', '4', ',']
        """
        return Stream(self._client.start_generating(prompt, options, config, images=images), self)

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def submit(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Run:
        """Like `generate`, but returns at once. Requests that overlap are run as a batch.

        Args:
            prompt: Text, a list of chat messages, a list of token ids, or a list of texts, images and sounds.
            images: One image or several, to go before the text of the last user message.
            config: A `SamplerConfig` or `GenerationConfig`. Keywords override it.

        Returns:
            The request, to wait for, `await` or cancel.

        Examples:
            >>> run = llm.submit("The capital of France is", raw=True, temperature=0, max_tokens=1)
            >>> run.result().text
            ' Paris'
        """
        return Run(self._client.start_generating(prompt, options, config, images=images), self)

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def generate_batch(
        self, prompts: Iterable[PromptLike], *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> list[Generation]:
        """Answer many prompts at once, all with the same options.

        An answer that fails has the stop reason `error`, and the cause in its notes. If all fail, the first error is
        raised. After an interrupt, `last_batch` holds the answers so far.

        Args:
            prompts: The prompts, each in any form that `generate` takes.
            images: One image or several, which every prompt gets.
            config: A `SamplerConfig` or `GenerationConfig`. Keywords override it.

        Returns:
            The answers, in the order of the prompts.

        Examples:
            >>> prompts = ["The capital of France is", "1, 2, 3, 4"]
            >>> [answer.text for answer in llm.generate_batch(prompts, raw=True, temperature=0, max_tokens=1)]
            [' Paris', ',']
        """
        iterates_its_parts = isinstance(prompts, (str, bytes, Mapping)) or hasattr(prompts, "columns")
        if iterates_its_parts or not isinstance(prompts, Iterable):
            checks.refuse("prompts", "a list of prompts", prompts)
        client = self._client
        settled, listed = client.check_options(options, config), list(prompts)
        pictures = [] if images is None else [Opened(part["image"]) for part in client.reader().images(images)]
        self._last_batch = jobs = list[GenerationJob]()
        ended: list[GenerationJob] = []

        def report() -> None:
            if jobs[0].elapsed() > _QUIET_S:
                progress.report(progress.Progress(f"Answering {len(listed):,} prompts", len(ended), len(listed)))

        with passing_progress(), job_window(tick=report) as window:
            for prompt in window.paced(listed):
                try:
                    job = client.submit(client.check_prompt(prompt, pictures), settled)
                except NbkitError as error:
                    (job := GenerationJob(client.info, settled)).finish(StopReason.ERROR, error)
                jobs.append(job)
                window.add(job, ended.append)
        if jobs and jobs[0].error and all(job.error for job in jobs):
            raise jobs[0].error
        for job in jobs:
            job.notes += [str(job.error)] if job.error else []
        return [job.result() for job in jobs]

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def sample(
        self,
        prompt: PromptLike,
        *,
        n: int = 20,
        key: Callable[[Generation], object] | None = None,
        images: Any = None,
        config: SamplerConfig | None = None,
        **options: Any,
    ) -> Samples:
        """Answer one prompt many times, to see whether another seed would say the same. The prompt is read once.

        Every sample has its own seed, which derives from `seed`. Under `choices`, each is drawn by its probability,
        unless you pass a temperature. After an interrupt, `last_samples` holds the answers so far.

        Args:
            prompt: Text, a list of chat messages, a list of token ids, or a list of texts, images and sounds.
            n: How many answers, up to 1,000.
            key: A function from a `Generation` to what is compared, such as its last number. Where it gives `None`,
                the sample is left out. By default, answers are compared as by `exact_match`, and JSON by its value.
            images: One image or several, to go before the text of the last user message.
            config: A `SamplerConfig` or `GenerationConfig`. Keywords override it.

        Returns:
            The answers, with their `groups`, `majority` and `agreement`.

        Examples:
            >>> samples = llm.sample("What is the capital of France?", n=5, choices=["Paris", "Rome"], seed=0)
            >>> len(samples), samples.majority
            (5, 'Paris')
        """
        return sample(self._client, prompt, images, n, key, config, options)

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def map(
        self,
        frame: Any,
        template: TemplateLike,
        *,
        images: Any = None,
        samples: int | None = None,
        vote_on: str | Callable[[str], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        executor: str | None = None,
        workers: int | None = None,
        address: str | None = None,
        config: SamplerConfig | None = None,
        **options: Any,
    ) -> Any:
        """Answer a prompt for each row of a table, as a batch.

        A row that fails has its cause in `error`, and the others go on. Under `choices` or `schema`, each row gets the
        likeliest answer unless you pass a temperature or `samples`. After an interrupt, `last_map` holds the finished
        rows.

        Args:
            frame: The rows: a pandas or Polars frame, an Arrow table, a Hugging Face dataset, or a list of dicts.
            template: The prompt, as a text or as chat messages, with `{{column}}` where a row's value goes. Nothing in
                it is evaluated.
            images: The column, or a list of columns, whose strings are paths or URLs of pictures. An entry that is no
                column is an image for every row.
            samples: Draw this many answers for each row, up to 1,000, as `sample` does, and keep their majority.
            vote_on: What they vote on, in place of the whole answer: a field of the schema, or a function of an
                answer's text, which gives `None` to abstain.
            checkpoint: A file that each row is written to as it finishes. The same call later does only the rest.
            executor: `"ray"` runs it on several copies of the model, through Ray Data.
            workers: How many copies. By default, one for each GPU or node, or two on a local cluster of CPUs.
            address: The Ray cluster, as `"auto"` or `"host:port"`. By default, the one that `ray.init` has joined,
                or `RAY_ADDRESS`, or a new local one.
            config: Options to start from. Keywords override it.

        Returns:
            The answers, as the kind of table that was given, in the same order and on the same index. It has
            `output`, `confidence`, `stop_reason`, `generated_tokens` and `error`, and also `p_<choice>` under
            `choices`, `tool_calls` with `tools`, and `seed` where one is drawn for each row. A `schema` adds `value`,
            and `<field>` and `p_<field>` for each top-level field. `samples` adds `agreement`, `voters` and `cut_off`.

        Examples:
            >>> places = pd.DataFrame({"country": ["France", "Italy"]})
            >>> llm.map(places, "Name the capital of {{country}}.", choices=["Paris", "Rome"]).output.tolist()
            ['Paris', 'Rome']
        """
        return MapCall(
            self._client,
            frame,
            template,
            images=images,
            samples=samples,
            vote_on=vote_on,
            checkpoint=checkpoint,
            executor=executor,
            workers=workers,
            address=address,
            config=config,
            **options,
        ).run()

    @takes_fields_of(GenerationConfig, SCORE_OPTIONS)
    @interrupts.watched()
    def score(
        self, text: str, *, prompt: PromptLike | None = None, images: Any = None, echo: bool = False, **options: Any
    ) -> Scores:
        """How likely each token of a text is, alone or as the answer to a prompt.

        A text alone gets no chat template, and its first token has no probability. Prompt and text must fit the
        context together; `nbkit.perplexity` takes longer texts.

        Args:
            text: The text to score.
            prompt: What the text answers, in any form that `generate` takes.
            images: One image or several, to go with the prompt.
            echo: Score the prompt's tokens too.

        Returns:
            Each token's log probability, rank and alternatives, and the totals.

        Examples:
            >>> scores = llm.score(" Paris", prompt="The capital of France is", raw=True)
            >>> [(token.text, token.rank) for token in scores.tokens]
            [(' Paris', 1)]
        """
        if unknown := options.keys() - SCORE_OPTIONS:
            known = ", ".join(("prompt", "echo", "images", *SCORE_OPTIONS))
            raise InputError(f"score has no option {min(unknown)}. It takes {known}.")
        job = self._client.start_scoring(text, prompt, build(GenerationConfig, None, options), echo, images)
        wait_for(job)
        return job.result()

    @takes_fields_of(GenerationConfig, options_of(GenerationConfig).keys() - PROMPT_OPTIONS)
    @interrupts.watched()
    def branch(self, gen: Generation, at: int, token: int | str, **options: Any) -> Generation:
        """Change one token of an answer, and see how the model goes on. It needs an in-process backend.

        Args:
            gen: The answer to branch from. Its settings are kept, unless keywords override them.
            at: How many of its tokens to keep.
            token: The token id, or the text, to force next.

        Returns:
            A new answer, which begins with the kept tokens. They count toward `max_tokens`.

        Examples:
            >>> answer = llm.generate("1, 2, 3,", raw=True, temperature=0, max_tokens=3)
            >>> llm.branch(answer, 1, "7").text
            ' 7,'
        """
        if token is None or token == "":
            checks.refuse("token", "a token id or some text", token)
        job = self._client.start_branch(gen, at, token, options)
        wait_for(job)
        return job.result()

    @interrupts.watched()
    def attribute(self, gen: Generation, parts: str | Iterable[str] = "sentences") -> Attribution:
        """Find which parts of a prompt caused an answer: score it again without each part, and with each alone.

        It needs a backend that can score. After an interrupt, `last_attribution` holds the parts that were reached.

        Args:
            gen: An answer of this model's, or of one with the same tokenizer. It may have been loaded from a file.
            parts: `"sentences"`, `"words"`, `"lines"` or `"paragraphs"`, where each image and sound is a part too; or
                a list of pieces that each occur once in the prompt. There may be 500.

        Returns:
            The `parts`, and for each the logprob that the answer `drops` without it, and gains from it `alone`.

        Examples:
            >>> gen = llm.generate("Rex is a parrot. It is raining. Rex is a", raw=True, temperature=0, max_tokens=2)
            >>> why = llm.attribute(gen, parts=["It is raining.", "Rex is a parrot."])
            >>> why.parts[why.drops.argmax()]
            'Rex is a parrot.'
        """
        output = LiveOutput()
        try:
            return attribute(self._client, gen, parts, output, lambda _: None)
        finally:
            output.finish(None)

    @property
    def last_attribution(self) -> Attribution | None:
        """The latest result of `attribute`. After an interrupt or an error, what was not reached is NaN.

        Examples:
            >>> _ = llm.attribute(llm.generate("Hi. Who are you?", max_tokens=2))
            >>> llm.last_attribution.parts
            ['Hi.', 'Who are you?']
        """
        return self._client.last_attribution

    def tokenize(self, text: str) -> list[int]:
        """The token ids of a text, with no special tokens added.

        Args:
            text: The text. A special token that it spells is read as that token.

        Examples:
            >>> llm.tokenize("Hello world")
            [19556, 905]
        """
        return self._client.runner().tokenize(checks.text("The text", text))

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of some token ids. Bytes that make no whole character become U+FFFD.

        Args:
            ids: The ids, as a list, an array or a tensor.

        Examples:
            >>> llm.detokenize([19556, 905])
            'Hello world'
        """
        return self._client.runner().detokenize(token_ids(ids))

    def server_stats(self) -> dict[str, float]:
        """The figures that a server keeps about all its requests, under its own names.

        vLLM and llama-server have them. For a model in this process, use `stats`.

        Examples:
            >>> llm.server_stats()
            Traceback (most recent call last):
            nbkit.core.errors.InputError: This model runs in this process, so there is no server. ...
        """
        return self._client.runner().server_stats()
