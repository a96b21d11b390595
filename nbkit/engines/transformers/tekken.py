"""Mistral's tekken.json, read by transformers' standard tokenizer.

Where mistral-common is installed, transformers gives another, which has no chat template and reads no special tokens.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.sources import weights

FILE = "tekken.json"
# The second silences a warning about the pattern, which `load` replaces.
STANDARD_TOKENIZER = {"mistral_format": False, "fix_mistral_regex": False}


def load(folder: Path, trust_remote_code: bool) -> Any:
    """It gives mistral-common's ids. Some of Mistral's tokenizer.json files split words by a wrong pattern."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import AutoTokenizer

    pattern = weights.read_settings(folder / FILE).get("config", {}).get("pattern")
    if not isinstance(pattern, str):
        raise LoadError(f"{folder / FILE} is damaged. Download it again.")
    if not (folder / "tokenizer.json").exists():
        return _converted(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **STANDARD_TOKENIZER)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    if tokenizer.chat_template is None:
        tokenizer.chat_template = weights.read_settings(folder / "chat_template.json").get("chat_template")
    return tokenizer


def folder_of(tokenizer: Any) -> Path | None:
    """Where the files are, if this is mistral-common's tokenizer or transformers' wrapper of it."""
    instruct = getattr(getattr(tokenizer, "tokenizer", tokenizer), "instruct_tokenizer", None)
    return Path(instruct.tokenizer.file_path).parent if instruct else None


def _converted(folder: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    from transformers.utils.import_utils import is_mistral_common_available

    if not is_mistral_common_available():
        raise LoadError(f"This model's only tokenizer is {FILE}. Run: %pip install mistral-common")
    tokenizer: Any = convert_tekken_tokenizer(str(folder / FILE))
    tokenizer.add_bos_token = True
    return tokenizer
