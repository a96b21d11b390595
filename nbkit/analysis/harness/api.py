"""`as_lm_eval`, which imports the harness only when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import NbkitError
from nbkit.models.llm import LLM


def as_lm_eval(
    llm: LLM,
    *,
    max_length: int | None = None,
    add_bos_token: bool | None = None,
    prefix_token_id: int | None = None,
    think: bool | str | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Any:
    """Wrap a model for `lm_eval.simple_evaluate`, so that lm-evaluation-harness runs its tasks on it.

    Requests are tokenized and truncated as by the harness's own transformers model. They are batched, so there is no
    batch size to choose. It needs the `lm-eval` extra.

    Args:
        llm: The model, on any engine, or a variant. A server that cannot score runs only generation tasks.
        max_length: The most tokens read at a time; a longer context loses its start. By default, the model's `n_ctx`.
        add_bos_token: Whether each text begins with the start token. By default, the tokenizer decides.
        prefix_token_id: The token that stands for an empty context. By default the start token, or else the end token.
        think: With a chat template, whether a thinking model thinks first: `True`, `False` or an effort.
        template_args: Variables for the chat template.

    Returns:
        An `lm_eval.api.model.LM`.

    Examples:
        >>> from lm_eval.api.instance import Instance
        >>> model = nbkit.as_lm_eval(llm)
        >>> pairs = [("One, two, three,", " four"), ("One, two, three,", " nine")]
        >>> scores = model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
        >>> [is_greedy for logprob, is_greedy in scores]
        [True, False]
    """
    if not isinstance(llm, LLM):
        checks.refuse("llm", "a language model from nbkit.load", llm)
    if find_spec("lm_eval") is None:
        raise NbkitError('as_lm_eval needs lm-evaluation-harness. Run: %pip install "lm-eval>=0.4.13"')
    from nbkit.analysis.harness.model import NbkitLM

    return NbkitLM(llm, max_length, add_bos_token, prefix_token_id, {"think": think, "template_args": template_args})
