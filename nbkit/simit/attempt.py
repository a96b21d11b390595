"""One attempt at an example: a triplet, a picture that the critic passes, and the difficulty filter."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TYPE_CHECKING, Any

from nbkit.core.images import open_image
from nbkit.simit import prompts, specs
from nbkit.simit.asking import Asker, UnusableError
from nbkit.simit.config import SIMITConfig
from nbkit.simit.result import Example
from nbkit.simit.skill import Skill
from nbkit.simit.steps import Steps

if TYPE_CHECKING:
    from PIL.Image import Image

_TRIPLET = specs.record(question=specs.words(160), answer=specs.words(40), description=specs.words(320))
_TRIPLET_TOKENS = 256
_SPEC_TOKENS = 512
# A small model keeps to a form far better if it is given the first words.
_QUESTION = {"regex": r" ?Question: (What|Which|Where|Who|How|Is|Are|Do|Does) [^\n.?]{3,120}\?", "max_tokens": 64}
_ANSWER = {"regex": r" ?\S[^\n]{0,39}", "max_tokens": 24}
_SENTENCE = {"regex": r" ?The (image|picture) shows ([^\n.]|\.[0-9]){5,240}\.", "max_tokens": 96}
_SCORE = {"regex": r" ?(Yes|No)\. Score: (100|[1-9]?[0-9])", "max_tokens": 16, "temperature": 0}


@dataclass(kw_only=True)
class Studio:
    """What the attempts for one question share. `lead` is the space that this model puts before an answer."""

    asker: Asker
    config: SIMITConfig
    images: Sequence[Image]
    skills: Mapping[str, Skill | None]
    image_generator: Callable[[str], Any] | None
    lead: str = ""
    asked: dict[str, str] = field(default_factory=dict)
    reminds: bool = True
    """Whether a prompt for one question lists those to avoid. A small model copies them, so a repeat switches this."""

    def write(self, parts: Sequence[Any], random: Random, **settings: Any) -> Steps[str]:
        usual = {"temperature": self.config.temperature, "seed": random.getrandbits(31)}
        return self.asker.write(parts, **{**usual, **settings})

    def triplets(self, kinds: Sequence[str | None], random: Random) -> Steps[list[Any]]:
        """One for each of `kinds`, in one call. Each is still to be checked, so that a bad one spoils no other."""
        prompt = [*self.images, prompts.triplets(kinds, list(self.asked.values()))]
        schema = specs.record(examples=specs.several(_TRIPLET, len(kinds), len(kinds)))
        text = yield from self.write(prompt, random, schema=schema, max_tokens=_TRIPLET_TOKENS * len(kinds))
        try:
            return list(specs.parsed(text, specs.record(examples={"type": "array"}))["examples"])
        except ValueError as error:
            raise UnusableError(f"The model's reply is unusable: {error}.") from None


class Attempt:
    def __init__(self, studio: Studio, example: Example, kind: str | None, random: Random) -> None:
        self.example = example
        self._studio, self._config, self._kind, self._random = studio, studio.config, kind, random

    def run(self, triplets: list[Any] | None = None) -> Steps[bool]:
        """Whether the example is kept. `triplets` is its share of a batch, if one was written for it."""
        try:
            yield from self._decomposed() if self._config.synthesis == "decomposed" else self._from_batch(triplets)
            yield from self._passed_picture()
            yield from self._filter()
        except UnusableError as error:
            self.note(status="dropped", reason=str(error))
            return False
        self.note(status="kept", reason=None)
        return True

    def note(self, **changes: Any) -> None:
        self.example = replace(self.example, **changes)

    def _from_batch(self, triplets: list[Any] | None) -> Steps[None]:
        if triplets is None:
            triplets = yield from self._studio.triplets([self._kind], self._random)
        if not triplets:
            raise UnusableError("The model wrote too few examples.")
        if fault := next(specs.faults(triplets[0], _TRIPLET), None):
            raise UnusableError(f"The model's example is unusable: {fault}.")
        self.note(**{name: _line(triplets[0][name], name) for name in _TRIPLET["properties"]})
        self._claim_question()

    def _decomposed(self) -> Steps[None]:
        images, asked = self._studio.images, list(self._studio.asked.values()) if self._studio.reminds else []
        yield from self._fill("question", [*images, prompts.question(self._kind, asked)], _QUESTION)
        self._claim_question()
        yield from self._fill("answer", [*images, prompts.answer(self.example)], _ANSWER)
        yield from self._fill("description", [*images, prompts.description(self.example)], _SENTENCE)

    def _fill(self, name: str, prompt: list[Any], form: Mapping[str, Any]) -> Steps[None]:
        self.note(reason=f"Writing the {name}")
        text = yield from self._studio.write(prompt, self._random, **form)
        self.note(**{name: _line(text.removeprefix("Question:").strip().partition("\n")[0], name)})

    def _claim_question(self) -> None:
        question = str(self.example.question)
        if (key := " ".join(re.findall(r"\w+", question.casefold()))) in self._studio.asked:
            self._studio.reminds = not self._studio.reminds
            raise UnusableError("The question is a repeat.")
        self._studio.asked[key] = question

    def _passed_picture(self) -> Steps[None]:
        config = self._config
        rounds = 1 if self.example.attempt < config.cheap_attempts else config.rounds
        for number in range(1, rounds + 1):
            if number > 1:
                yield from self._fill("description", [self.example.image, prompts.revision(self.example)], _SENTENCE)
            self.note(rounds=number, image=None, spec=None, score=None)
            yield from self._picture()
            if not config.use_critic or (score := (yield from self._score())) >= config.pass_score:
                return
        raise UnusableError(f"The critic gave it {score}, and {config.pass_score} passes.")

    def _picture(self) -> Steps[None]:
        self.note(skill=(name := (yield from self._route())))
        if skill := self._studio.skills[name]:
            yield from self._draw(skill)
            return
        self.note(reason="Painting")
        yield from self._studio.asker.pause()
        try:
            made = self._studio.image_generator(self.example.description)  # type: ignore[arg-type, misc]
            self.note(image=open_image(made.images[0] if isinstance(getattr(made, "images", None), list) else made))
        except Exception as error:
            raise UnusableError(f"The image generator failed: {_said(error)}.") from None

    def _route(self) -> Steps[str]:
        names = list(self._studio.skills)
        if len(names) == 1 or not self._config.use_router:
            return names[0]
        self.note(reason="Choosing a skill")
        prompt = prompts.route(self.example, self._studio.skills)
        choices = [self._studio.lead + name for name in names]
        text = yield from self._studio.write([prompt], self._random, choices=choices, max_tokens=48)
        if name := next((word for word in re.findall(r"\w+", text.lower()) if word in names), None):
            return str(name)
        raise UnusableError("The router named no skill.")

    def _draw(self, skill: Skill) -> Steps[None]:
        prompt = prompts.spec(self.example, skill)
        # A spec should follow its description, so it is sampled less freely.
        form = {"schema": skill.schema, "max_tokens": _SPEC_TOKENS, "temperature": self._config.temperature / 2}
        for tried in range(self._config.repairs + 1):
            self.note(reason="Repairing the spec" if tried else "Writing the spec")
            text = yield from self._studio.write([prompt], self._random, **form)
            try:
                self.note(spec=(spec := specs.parsed(text, skill.schema)))
                self.note(image=open_image(skill.draw(copy.deepcopy(spec))))
                return
            except Exception as error:  # whatever a renderer makes of a model's spec
                fault = _said(error)
            prompt = prompts.repair(self.example, skill, text, fault)
        raise UnusableError(f"Its spec could not be drawn: {fault}.")

    def _score(self) -> Steps[int]:
        self.note(reason="With the critic")
        text = yield from self._studio.write([self.example.image, prompts.critic(self.example)], self._random, **_SCORE)
        if not (number := re.search(r"-?\d+", text)) or not 0 <= float(number[0]) <= 100:
            raise UnusableError("The critic gave no score from 0 to 100.")
        self.note(score=int(float(number[0])))
        return int(float(number[0]))

    def _filter(self) -> Steps[None]:
        example, config, studio = self.example, self._config, self._studio
        if not config.use_filter:
            return
        self.note(reason="Scoring its answer")
        # Unless it is asked to be brief, a model expects a sentence, and every short answer looks too hard.
        prompt = [example.image, prompts.answer(example)]
        c = yield from studio.asker.confidence(f"{studio.lead}{example.answer}", prompt)
        self.note(confidence=c)
        if c is None:
            raise UnusableError("Its answer's confidence is unknown.")
        if not config.in_band(c):
            side = f"hard: below {config.t_low:.3g}" if c < config.t_low else f"easy: above {config.t_high:.3g}"
            raise UnusableError(f"Too {side}.")


def _line(text: str, name: str) -> str:
    if not any(char.isalnum() for char in text):
        raise UnusableError(f"The model wrote no {name}.")
    return " ".join(text.split())


def _said(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
