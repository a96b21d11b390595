"""Looking inside transformers models, against plain transformers with hooks."""

import pytest

import nbkit
from tests.support.agreement import pairs
from tests.support.families import FAMILIES
from tests.support.inside import GPT2, AgreesInside, FindsGpt2Results


class TestFamilies(AgreesInside):
    pair = pairs("transformers", FAMILIES)


@pytest.mark.heavy
class TestGpt2(FindsGpt2Results):
    @pytest.fixture(scope="class")
    @staticmethod
    def gpt2():
        with nbkit.load(GPT2, backend="transformers") as llm:
            yield llm
