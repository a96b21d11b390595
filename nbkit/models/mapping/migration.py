"""The rows that nbkit's first release saved: their keys, and which of them it got right."""

from __future__ import annotations

from collections import Counter

from nbkit.core.config import GenerationConfig
from nbkit.core.thinking import TAG
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.transformers.fingerprint import global_hooks
from nbkit.models.client import LLMClient
from nbkit.models.mapping.keys import digest, numbered, settings_of
from nbkit.models.mapping.prompts import Parts
from nbkit.results.rows import Draws, Row

_THOUGHTS = "did not always part a thought from its answer"
_LONGROPE_TOKENS = 4000  # past its original length, which is 4,096 with the template, such a model's numbers were wrong


class FirstRelease:
    """Finds a row under its old key. `flaw` is why such rows cannot be reused: "That release <flaw>"."""

    def __init__(
        self, client: LLMClient, config: GenerationConfig, samples: int | None, rows: dict[str, Row | Draws]
    ) -> None:
        self._client, self._config, self._rows = client, config, rows
        self._seen: Counter[str] = Counter()
        self.flaw = "took no votes" if samples else _flaw(client, config)
        self._run = None if self.flaw else digest([_model_digest(client), settings_of(config)])

    def take(self, parts: Parts) -> Row | None:
        if self._run is None:
            return None
        if not (texts := [part for part in parts if isinstance(part, str)]) or len(texts) < len(parts):
            self.flaw = "read some images wrongly"
            return None
        if not isinstance(row := self._rows.pop(numbered(digest([self._run, texts]), self._seen), None), Row):
            return None
        if flaw := self._flaw_in(f"{self._config.system or ''}\n{texts[0]}", row):
            self.flaw = flaw
        return None if flaw else row

    def _flaw_in(self, text: str, row: Row) -> str | None:
        encoder = self._client.engine_runner().encoder
        ids = encoder.vocabulary.encode(text)
        if TAG.search(text) or not encoder.vocabulary.special_ids().isdisjoint(ids):
            return "let a prompt's text name control tokens"
        if row.choice_probs and encoder.space_before_answer(text, self._config):
            return "scored an option's letter without the space that this model puts before an answer"
        if not row.output or TAG.search(row.output):
            return _THOUGHTS
        return "was not right on every long text" if len(ids) + (row.generated_tokens or 0) > _LONGROPE_TOKENS else None


def _flaw(client: LLMClient, config: GenerationConfig) -> str | None:
    runner, origin = client.runner(), client.origin
    if client.context:
        return "had no variants"
    if config.tools:
        return "had no tools"
    if config.constraint:
        return f"gave other answers and confidences under {config.constraint}"
    if not isinstance(runner, EngineRunner) or (origin and origin.in_memory) or global_hooks():
        return "did not record enough to tell that this is the same model"
    encoder = runner.encoder
    if encoder.has_template and ((thinks := encoder.template.reasoning).format.closing or thinks.possible):
        return _THOUGHTS
    if runner.suppresses_tokens:
        return "ignored the tokens that this model's generation config suppresses"
    if client.info.backend == "mlx" or (client.info.backend == "llama_cpp" and encoder.adds_space):
        return f"was not right for every such model on {client.info.backend}"
    return None


def _model_digest(client: LLMClient) -> str:
    info, origin = client.info, client.origin
    weights = origin and [*origin.weights(), origin.template, origin.config.engine_args, origin.config.model]
    name = None if origin and origin.on_disk else info.source
    return digest([name, info.backend, info.precision, info.revision, info.n_ctx, weights])
