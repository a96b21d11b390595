"""The tokenizer and chat template that an adapter was saved with, where they are not its base's."""

from __future__ import annotations

from typing import Any, cast

from nbkit.core import interrupts
from nbkit.core.errors import InputError, LoadError, NbkitError, detached
from nbkit.core.files import read_text
from nbkit.decoding.engine import Vocabulary
from nbkit.engines.adapters import AdapterSupport, misfit
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.sources import weights
from nbkit.sources.adapters import AdapterFiles

_SAMPLE = "The river runs past 12 old mills."
_COMPARED = 200


class _WithTemplate:
    """A vocabulary with another chat template."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary, self.chat_template, self.tool_template = vocabulary, template, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vocabulary, name)


def own_vocabulary(
    files: AdapterFiles, runner: EngineRunner, support: AdapterSupport, trust_remote_code: bool
) -> Vocabulary | None:
    """`None` if it reads text as the base does. A tokenizer with other ordinary tokens is another model's."""
    base, folder, rows = runner.base_vocabulary, files.weights.parent, files.table_rows()
    size = max(base.size, rows or 0)
    if files.format == "gguf" or not weights.has_tokenizer(folder):
        if size > base.size:
            raise LoadError(f"The adapter {files.name} has rows for new tokens. Save its tokenizer in its folder too.")
        return _with_template(base, _template_in(files))
    tokenizer = _tokenizer_of(files, trust_remote_code)
    own = TokenizerVocabulary(tokenizer, size, base.end_ids)
    own.chat_template = own.chat_template or base.chat_template
    added = {token: str(entry) for token, entry in tokenizer.added_tokens_decoder.items()}
    shared = min(base.size, len(tokenizer))
    for token in range(0, shared, 1 + shared // _COMPARED):
        if token not in added and (ours := base.piece(token)).strip() != (theirs := own.piece(token)).strip():
            raise misfit(files.name, runner.info.name, f"its token {token} is {theirs!r}, and the model's is {ours!r}")
    new = {token: text for token, text in added.items() if token not in base.encode(text)}
    new.pop(tokenizer.pad_token_id, None)  # which is in no text
    if beyond := [text for token, text in new.items() if token >= size]:
        raise LoadError(
            f"The tokenizer of {files.name} adds {beyond[0]!r}, for which neither it nor the model has an embedding. "
            "Save the adapter with save_embedding_layers=True."
        )
    if rows and not support.replaces_weights and (new or size > base.size):
        raise InputError(
            f"The adapter {files.name} has embeddings for new tokens, which {runner.info.backend} cannot apply. "
            "Use the transformers backend, or merge it into the model."
        )
    same_ends = own.end_ids == base.end_ids and own.special_tokens.get("eos_token") == base.special_tokens.get(
        "eos_token"
    )
    if new or size > base.size or not same_ends or _opening(own) != _opening(base):
        return own
    return _with_template(base, own.chat_template)


def _with_template(base: Vocabulary, template: str | None) -> Vocabulary | None:
    return cast(Vocabulary, _WithTemplate(base, template)) if template and template != base.chat_template else None


def _opening(vocabulary: Vocabulary) -> int:
    """How many tokens it puts around a text."""
    return len(vocabulary.encode(_SAMPLE, add_special=True)) - len(vocabulary.encode(_SAMPLE))


def _template_in(files: AdapterFiles) -> str | None:
    if files.format == "gguf":
        return None
    if (path := files.weights.with_name("chat_template.jinja")).is_file():
        return read_text(path, "chat template")
    template = weights.read_settings(files.weights.with_name("tokenizer_config.json")).get("chat_template")
    return template if isinstance(template, str) else None


def _tokenizer_of(files: AdapterFiles, trust_remote_code: bool) -> Any:
    try:
        with interrupts.held():  # it may import transformers
            return load_tokenizer(files.weights.parent, trust_remote_code)
    except NbkitError:
        raise
    except Exception as error:
        cure = "Save it again; or remove its files, and the base's is used."
        raise detached(error, LoadError, f"The tokenizer of {files.name} did not load", cure) from None
