"""An option is declared once, and its checks, defaults and documentation follow from that."""

import inspect
import pickle
from dataclasses import FrozenInstanceError, dataclass

import numpy as np
import pytest

import nbkit
from nbkit import EmbeddingConfig, GenerationConfig, ModelConfig, NbkitError, SamplerConfig
from nbkit.core.config import changed_options, is_greedy
from nbkit.core.options import Options, build, derive, option, options_of, tagged
from nbkit.models.signatures import takes_fields_of


@dataclass(frozen=True, kw_only=True)
class Brewing(Options):
    """How tea is made.

    Examples:
        >>> Brewing()
    """

    cups: int = option(1, "How many.", bounds=(1, 12), tags=["amount"])
    minutes: float | None = option(3.0, "How long.", bounds=(0, 10))
    leaf: str = option("black", "Which tea.", one_of=("black", "green", "white"))
    milk: bool = option(False, "Add milk.")
    label: str | None = option(None, "A name.", check=lambda _, value: value.title())

    def _check_together(self):
        if self.milk and self.leaf != "black":
            raise NbkitError("Milk goes with black tea.")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cups": 13}, "cups must be a whole number from 1 to 12, not 13"),
        ({"cups": True}, "cups must be a whole number"),
        ({"cups": 1.0}, "cups must be a whole number"),
        ({"cups": None}, "cups must be a whole number"),
        ({"minutes": float("nan")}, "minutes must be a number from 0 to 10"),
        ({"leaf": "red"}, "leaf must be black, green or white, not 'red'"),
        ({"leaf": np.array(["black", "green"])}, "leaf must be black, green or white"),
        ({"milk": 0}, "milk must be True or False"),
        ({"milk": True, "leaf": "green"}, "Milk goes with black tea"),
    ],
)
@pytest.mark.parametrize("make", [lambda given: Brewing(**given), lambda given: build(Brewing, Brewing(), given)])
def test_bad_values_are_refused(make, given, message):
    with pytest.raises(NbkitError, match=message):
        make(given)


def test_values_are_kept_in_their_plain_form():
    config = build(Brewing, Brewing(cups=np.int64(2)), {"minutes": None, "label": "earl grey"})
    assert vars(config) == {"cups": 2, "minutes": None, "leaf": "black", "milk": False, "label": "Earl Grey"}
    assert type(config.cups) is int
    with pytest.raises(FrozenInstanceError):
        config.cups = 3


def test_build_names_a_misspelt_option_and_a_wrong_config():
    with pytest.raises(NbkitError, match=r"no option called cupps\. Did you mean cups"):
        build(Brewing, None, {"cupps": 2})
    with pytest.raises(NbkitError, match="config must be a GenerationConfig"):
        build(GenerationConfig, ModelConfig(), {})


def test_what_was_checked_is_not_checked_again():
    checked = []

    @dataclass(frozen=True, kw_only=True)
    class Counted(Options):
        a: int = option(0, "One.", check=lambda name, value: checked.append(name) or value)
        b: int = option(0, "Another.", check=lambda name, value: checked.append(name) or value)

    first = Counted(a=1)
    last = derive(build(Counted, first, {"b": 2}), a=3)
    assert (checked, vars(first), vars(last)) == (["a", "b"], {"a": 1, "b": 0}, {"a": 3, "b": 2})


def test_a_pickle_from_before_an_option_gets_its_default():
    old = GenerationConfig(top_k=3)
    del vars(old)["min_p"]
    opened = pickle.loads(pickle.dumps(old))
    assert vars(opened) == vars(GenerationConfig(top_k=3))
    assert changed_options(opened) == {"top_k"}  # the temperature still counts as not passed


@pytest.mark.parametrize("kind", [GenerationConfig, ModelConfig, EmbeddingConfig, nbkit.simit.SIMITConfig])
def test_every_field_is_an_option_whose_default_is_within_its_bounds(kind):
    """A default is never checked at run time."""
    assert list(options_of(kind)) == list(kind.__dataclass_fields__)
    for each in options_of(kind).values():
        if each.bounds and each.default is not None:
            assert each.bounds[0] <= each.default <= (*each.bounds, np.inf)[1]


def test_tags_select_options():
    assert (tagged(Brewing, "amount", "other"), tagged(Brewing, "other")) == (("cups",), ())


def test_a_class_documents_its_options():
    assert Brewing.__doc__.splitlines() == [
        "How tea is made.",
        "",
        "Attributes:",
        "    cups: How many. From 1 to 12. Default: `1`.",
        "    minutes: How long. From 0 to 10. Default: `3.0`.",
        "    leaf: Which tea. Default: `'black'`.",
        "    milk: Add milk. Default: `False`.",
        "    label: A name.",
        "",
        "Examples:",
        "    >>> Brewing()",
    ]


def test_a_function_documents_the_options_that_it_takes():
    @takes_fields_of(Brewing, ["cups", "leaf", "milk"])
    def serve(guest, *, leaf="green", **options):
        """Serve tea.

        Args:
            guest: For whom,
                if anyone.
            **options: Those of Brewing,
                or some.
            leaf: Its own.

        Returns:
            Tea.
        """

    assert str(inspect.signature(serve)) == "(guest, *, leaf='green', cups: 'int' = 1, milk: 'bool' = False)"
    assert serve.__doc__.splitlines()[2:] == [
        "Args:",
        "    guest: For whom,",
        "        if anyone.",
        "    leaf: Its own.",
        "    cups: How many. From 1 to 12. Default: `1`.",
        "    milk: Add milk. Default: `False`.",
        "",
        "Returns:",
        "    Tea.",
    ]


@pytest.mark.parametrize(
    ("given", "greedy"),
    [
        *(({name: value}, True) for name, value in [("temperature", 0), ("top_k", 1), ("top_p", 0)]),
        ({"temperature": 1e-9}, True),
        ({}, False),
        ({"temperature": None, "top_k": 0, "top_p": None}, False),
    ],
)
def test_greedy(given, greedy):
    assert is_greedy(SamplerConfig(**given)) is greedy
