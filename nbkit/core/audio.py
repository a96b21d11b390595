"""A sound, as models are given it."""

from __future__ import annotations

import io
import wave
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 16_000


@dataclass(frozen=True, eq=False)
class Audio:
    """A sound as models are given it. `open_audio` makes one.

    Attributes:
        samples: Mono float32 at 16 kHz, from about -1 to 1, of shape (samples,).

    Examples:
        >>> nbkit.open_audio(np.zeros(48_000), rate=48_000)
        <Audio of 1.0 s>
    """

    samples: NDArray[np.float32]

    @property
    def duration_s(self) -> float:
        """The length in seconds.

        Examples:
            >>> nbkit.open_audio(np.zeros(4_000), rate=8_000).duration_s
            0.5
        """
        return len(self.samples) / RATE

    def wav(self) -> bytes:
        """The bytes of a 16-bit WAV file.

        Examples:
            >>> data = nbkit.open_audio(np.zeros(8_000), rate=16_000).wav()
            >>> data[:4], nbkit.open_audio(data).duration_s
            (b'RIFF', 0.5)
        """
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, RATE, len(self.samples), "NONE", ""))
            writer.writeframes(np.rint(self.samples * 32768).clip(-32768, 32767).astype(np.int16).tobytes())
        return file.getvalue()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Audio) and np.array_equal(self.samples, other.samples)

    def __hash__(self) -> int:
        return hash(len(self.samples))

    def __repr__(self) -> str:
        return f"<Audio of {self.duration_s:.1f} s>"
