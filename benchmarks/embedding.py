"""nbkit's time over sentence-transformers' for embedding, and over transformers' for Whisper, in one run."""

import random
import statistics
import time

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer

import nbkit
from tests.support import voice
from tests.support.embedding import MINILM

WHISPER = "openai/whisper-tiny"
SPEECH = "The train left the station early in the morning, and a farmer was walking across the field with his dog."


def ratio(ours, theirs, repeats=5):
    """The median over runs in turn, after one of each to warm up."""

    def seconds(run):
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return statistics.median([seconds(ours) / seconds(theirs) for _ in range(repeats + 1)][1:])


def embedding():
    choose = random.Random(0)
    texts = [" ".join(choose.choices(SPEECH.split(), k=choose.randint(4, 40))) for _ in range(128)]
    ours, theirs = nbkit.load(MINILM), SentenceTransformer(MINILM)
    return ratio(lambda: ours.embed(texts), lambda: theirs.encode(texts))


def speech():
    audio, ours = nbkit.open_audio(voice.spoken(SPEECH), rate=voice.RATE), nbkit.load(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).to(ours.info.device)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)

    def theirs():
        inputs = processor(np.array(audio.samples), sampling_rate=16_000, return_tensors="pt").to(model.device)
        processor.batch_decode(model.generate(**inputs, language="en"))

    return ratio(lambda: ours.transcribe(audio, language="en"), theirs)


if __name__ == "__main__":
    print(f"embedding 128 texts: {embedding():.2f} of sentence-transformers' time")
    print(f"transcribing a sentence: {speech():.2f} of transformers' time")
