"""A transformers tokenizer as a vocabulary of byte strings."""

from __future__ import annotations

import re
import threading
from pathlib import Path
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.decoding.control_tokens import TURN
from nbkit.engines.transformers import tekken
from nbkit.sources import weights

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others, in order, as U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))},
}


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if (folder / tekken.FILE).exists():
        return tekken.load(folder, trust_remote_code)
    if not weights.has_tokenizer(folder):
        raise LoadError(f"{folder} has no tokenizer.json. Save the model's tokenizer there too.")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def piece_bytes(text: str, name: str) -> bytes:
    """A token's bytes, from its decoded text; or from its name in the vocabulary, if it is part of a character."""
    if "\ufffd" in text:
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()


class TokenizerVocabulary:
    def __init__(self, tokenizer: Any, size: int, end_ids: frozenset[int]) -> None:
        if folder := tekken.folder_of(tokenizer):
            tokenizer = load_tokenizer(folder, trust_remote_code=False)
        self._tokenizer = tokenizer
        self._lock = threading.RLock()
        self._pieces: dict[int, bytes] = {}
        self.size = size
        self.end_ids = frozenset(
            token for token in end_ids | weights.declared_end_ids(tokenizer.eos_token_id) if token < size
        )
        template = tokenizer.chat_template
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template
        self.tool_template: str | None = template.get("tool_use") if isinstance(template, dict) else None
        self.special_tokens = {
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        }
        self._anchor = self.encode("a")[-1:]
        self._anchor_text = self._decode(self._anchor)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    def special_ids(self) -> frozenset[int]:
        added = self._tokenizer.added_tokens_decoder.items()
        return frozenset([*self._tokenizer.all_special_ids, *(token for token, entry in added if entry.special)])

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            with self._lock:
                self._pieces[token] = self._find_piece(token)
        return self._pieces[token]

    def _find_piece(self, token: int) -> bytes:
        # Models often have more rows than their tokenizer has tokens.
        if token >= len(self._tokenizer) or (name := self._tokenizer.convert_ids_to_tokens(token)) is None:
            return b""
        if TURN.fullmatch(name):  # some decoders would make a space of the ▁ in DeepSeek's
            return str(name).encode()
        # Decoded after another token, since decoders drop the space that begins a text.
        return piece_bytes(self._decode([*self._anchor, token]).removeprefix(self._anchor_text), name)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
