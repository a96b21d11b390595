"""From text to token ids and back, such that data never becomes a control token."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache

from nbkit.core.errors import InputError
from nbkit.core.filled import as_data, spans_of
from nbkit.decoding.blocks import blocks
from nbkit.decoding.control_tokens import MARK, ControlTokens, refuse_forged
from nbkit.decoding.engine import Vocabulary, encode_continuation, special_around

# No real text averages this many characters a token, so longer prompts are refused without tokenizing them.
_MAX_CHARS_PER_TOKEN = 32
_ALWAYS_TOKENIZED_CHARS = 100_000


class TextEncoder:
    def __init__(self, vocabulary: Vocabulary, n_ctx: int) -> None:
        self.vocabulary = vocabulary
        self.n_ctx = n_ctx
        # What the tokenizer puts around a text: special tokens, and SentencePiece's leading space.
        plain, framed = vocabulary.encode("a"), vocabulary.encode("a", add_special=True)
        self.opening, self.closing = special_around(plain, framed)
        self.adds_space = b"".join(map(vocabulary.piece, plain)) == b" a"
        self._special_ids = cache(vocabulary.special_ids)
        self._controls = ControlTokens(vocabulary.encode, self._spelling, self._is_special, self._is_between_turns)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a whole text, after the tokenizer's opening tokens."""
        return self._opened(self._cut(text)[1])

    def tokenize_in_blocks(self, text: str, size: int) -> Iterator[tuple[int, list[int], list[bytes]]]:
        """For a text of any length. For each block of about `size` characters: its start, its ids and their bytes."""
        for start, block, known in blocks(text, size, self.vocabulary.encode):
            self.check_ids(ids := self.vocabulary.encode(block))
            if start:
                yield start, ids[known:], self._pieces(ids)[known:]
            else:
                yield start, (ids := self._opened(ids)), self.shown(ids, block)
        yield len(text), self.closing, [b""] * len(self.closing)

    def continuation(self, text: str) -> list[int]:
        """The ids of `text` as the middle of a longer one, so without SentencePiece's added space."""

        def encode(whole: str) -> list[int]:
            return self._cut(whole)[1]

        return encode_continuation(text, encode) if self.adds_space else encode(text)

    def data_ids(self, text: str) -> list[int]:
        """Like `continuation`, for a text that can name no control token."""
        return self.continuation(as_data(text))

    def decode(self, ids: Sequence[int]) -> str:
        self.check_ids(ids)
        return b"".join(self._pieces(ids)).decode(errors="replace")

    def shown(self, ids: list[int], text: str) -> list[bytes]:
        """The bytes of `ids`, which begin with `text`. What the tokenizer put in front gets none."""
        opening, added = b"".join(map(self.vocabulary.piece, self.opening)), len(self.opening)
        typed = not any(start < len(opening) for start, _ in spans_of(text))
        if ids[:added] != self.opening or (typed and text.encode().startswith(opening)):
            added = 0
        return [b""] * added + self._pieces(ids[added:])

    def check_ids(self, ids: Sequence[int]) -> None:
        if ids and max(ids) >= self.vocabulary.size:
            raise InputError(
                f"There is no token id {max(ids)}: this model's ids run from 0 to {self.vocabulary.size - 1}."
            )

    def require_own(self, ids: Sequence[int], text: str, model: str, prompt_ids: Sequence[int] = ()) -> None:
        """Refuse an answer of `model`'s whose ids do not spell its text in this vocabulary."""
        readable = max([*prompt_ids, *ids], default=0) < self.vocabulary.size
        spelt = b"".join(map(self.vocabulary.piece, ids)).decode(errors="replace") if readable else None
        if spelt is None or not spelt.lstrip().startswith(text.lstrip()):  # a text may lack the template's space
            raise InputError(f"That answer is in the tokens of {model}. Use that model.")

    def require_uncut(self, text: str, reader: str, markers: Collection[str] = ()) -> None:
        """Refuse data that spells a control token, for a `reader` that will be sent this text and not its ids."""
        spellings = {*markers, *self._controls.among(self.vocabulary.encode(text))}
        refuse_forged(text, True, lambda _: spellings, reader)

    def _cut(self, text: str, markers: Collection[str] = ()) -> tuple[str, list[int]]:
        """The text with a `MARK` inside each control token that its data spells, and its ids when cut there."""
        self._check_length(len(text))
        self.check_ids(ids := self.vocabulary.encode(text))
        return self._controls.cut(text, ids, self._encode_cut, markers)

    def _encode_cut(self, text: str) -> list[int]:
        first, *rest = text.split(MARK)
        if len(rest) >= self.n_ctx:
            raise InputError(
                f"The text has over {len(rest)} tokens, and the context holds {self.n_ctx}. "
                "Shorten it, or load the model with a larger n_ctx."
            )
        ids = {piece: self.continuation(piece) for piece in set(rest)}
        return self.vocabulary.encode(first) + [token for piece in rest for token in ids[piece]]

    def _check_length(self, characters: int) -> None:
        if characters > (limit := max(_ALWAYS_TOKENIZED_CHARS, _MAX_CHARS_PER_TOKEN * self.n_ctx)):
            raise InputError(
                f"The text has {characters:,} characters, and the limit for a context of {self.n_ctx} tokens "
                f"is {limit:,}. Shorten it, or load the model with a larger n_ctx."
            )

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _pieces(self, ids: Sequence[int]) -> list[bytes]:
        """The bytes of tokens that begin a text."""
        pieces = [self.vocabulary.piece(token) for token in ids]
        if self.adds_space and pieces:
            pieces[0] = pieces[0].removeprefix(b" ")
        return pieces

    def _has_token(self, text: str) -> bool:
        return len(ids := self.continuation(text)) == 1 and self.vocabulary.piece(ids[0]) == text.encode()

    def _spelling(self, token: int) -> str:
        return self.vocabulary.piece(token).decode(errors="replace")

    def _is_special(self, token: int) -> bool:
        return token in self._special_ids()

    def _is_between_turns(self, spelling: str) -> bool:
        """Whether a chat template writes this text between turns."""
        return False
