"""One attempt at an example: write a (question, answer, description) triplet, draw it, and check the picture."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TYPE_CHECKING, Any

from nbkit.media.images import open_image
from nbkit.simit import prompts, specs
from nbkit.simit.config import SIMITConfig
from nbkit.simit.coroutines import Task
from nbkit.simit.critic import score_picture
from nbkit.simit.model_calls import ModelCalls, UnusableError
from nbkit.simit.result import Example
from nbkit.simit.skill import Skill

if TYPE_CHECKING:
    from PIL.Image import Image

_TRIPLET = specs.record(question=specs.words(160), answer=specs.words(40), description=specs.words(320))
_TRIPLET_TOKENS = 256
_SPEC_TOKENS = 512
# A small model keeps to a form far better if it is given the first words.
_QUESTION = {"regex": r" ?Question: (What|Which|Where|Who|How|Is|Are|Do|Does) [^\n.?]{3,120}\?", "max_tokens": 64}
_ANSWER = {"regex": r" ?\S[^\n]{0,39}", "max_tokens": 24}
_SENTENCE = {"regex": r" ?The (image|picture) shows ([^\n.]|\.[0-9]){5,240}\.", "max_tokens": 96}


@dataclass
class AttemptContext:
    """What the attempts for one question share."""

    calls: ModelCalls
    config: SIMITConfig
    images: Sequence[Image]
    skills: Mapping[str, Skill | None]
    image_generator: Callable[[str], Any] | None
    answer_prefix: str = ""
    """The space that this model puts before an answer, if any."""
    asked: dict[str, str] = field(default_factory=dict)
    lists_asked: bool = True
    """Whether the prompt for a question lists those to avoid. A small model copies them, so a repeat toggles this."""

    def write(self, parts: Sequence[Any], random: Random, **settings: Any) -> Task[str]:
        defaults = {"temperature": self.config.temperature, "seed": random.getrandbits(31)}
        return self.calls.write(parts, **defaults | settings)

    def triplets(self, kinds: Sequence[str | None], random: Random) -> Task[list[Any]]:
        """One for each of `kinds`, in one call. Each is still to be checked, so that a bad one spoils no other."""
        prompt = [*self.images, prompts.triplets(kinds, list(self.asked.values()))]
        schema = specs.record(examples=specs.several(_TRIPLET, len(kinds), len(kinds)))
        text = yield from self.write(prompt, random, schema=schema, max_tokens=_TRIPLET_TOKENS * len(kinds))
        try:
            return list(specs.parsed(text, specs.record(examples={"type": "array"}))["examples"])
        except ValueError as error:
            raise UnusableError(f"The model's reply is unusable: {error}.") from None


class Attempt:
    def __init__(self, context: AttemptContext, example: Example, kind: str | None, random: Random) -> None:
        self.example = example
        self._context, self._config, self._kind, self._random = context, context.config, kind, random

    def run(self, triplets: list[Any] | None = None) -> Task[bool]:
        """Whether the example is kept. `triplets` is its share of a batch, if one was written for it."""
        try:
            yield from self._decomposed() if self._config.synthesis == "decomposed" else self._from_batch(triplets)
            yield from self._draw_until_passed()
            yield from self._filter()
        except UnusableError as error:
            self.update(status="dropped", reason=str(error))
            return False
        self.update(status="kept", reason=None)
        return True

    def update(self, **changes: Any) -> None:
        self.example = replace(self.example, **changes)

    def _from_batch(self, triplets: list[Any] | None) -> Task[None]:
        if triplets is None:
            triplets = yield from self._context.triplets([self._kind], self._random)
        if not triplets:
            raise UnusableError("The model wrote too few examples.")
        if fault := specs.first_fault(triplets[0], _TRIPLET):
            raise UnusableError(f"The model's example is unusable: {fault}.")
        self.update(**{name: _line(triplets[0][name], name) for name in _TRIPLET["properties"]})
        self._refuse_repeat()

    def _decomposed(self) -> Task[None]:
        images, asked = self._context.images, list(self._context.asked.values()) if self._context.lists_asked else []
        yield from self._write_field("question", [*images, prompts.question(self._kind, asked)], _QUESTION)
        self._refuse_repeat()
        yield from self._write_field("answer", [*images, prompts.answer(self.example)], _ANSWER)
        yield from self._write_field("description", [*images, prompts.description(self.example)], _SENTENCE)

    def _write_field(self, name: str, prompt: list[Any], form: Mapping[str, Any]) -> Task[None]:
        self.update(reason=f"Writing the {name}")
        text = yield from self._context.write(prompt, self._random, **form)
        self.update(**{name: _line(text.removeprefix("Question:").strip().partition("\n")[0], name)})

    def _refuse_repeat(self) -> None:
        question = str(self.example.question)
        if (key := " ".join(re.findall(r"\w+", question.casefold()))) in self._context.asked:
            self._context.lists_asked = not self._context.lists_asked
            raise UnusableError("The question is a repeat.")
        self._context.asked[key] = question

    def _draw_until_passed(self) -> Task[None]:
        """Each picture is judged by the first description, or revisions could drift to one where the answer fails."""
        config, wanted = self._config, str(self.example.description)
        rounds = 1 if self.example.attempt < config.cheap_attempts else config.rounds
        for number in range(1, rounds + 1):
            if number > 1:
                prompt = [self.example.image, prompts.revision(self.example)]
                yield from self._write_field("description", prompt, _SENTENCE)
            self.update(rounds=number, image=None, spec=None, score=None)
            yield from self._picture()
            if not config.use_critic or (score := (yield from self._score(wanted))) >= config.pass_score:
                return
        raise UnusableError(f"The critic gave it {score}, and {config.pass_score} passes.")

    def _picture(self) -> Task[None]:
        self.update(skill=(name := (yield from self._route())))
        if skill := self._context.skills[name]:
            yield from self._draw(skill)
            return
        self.update(reason="Painting")
        yield from self._context.calls.pause()
        try:
            made = self._context.image_generator(self.example.description)  # type: ignore[arg-type, misc]
            self.update(image=open_image(made.images[0] if isinstance(getattr(made, "images", None), list) else made))
        except Exception as error:
            raise UnusableError(f"The image generator failed: {_first_line(error)}.") from None

    def _route(self) -> Task[str]:
        names = list(self._context.skills)
        if len(names) == 1 or not self._config.use_router:
            return names[0]
        self.update(reason="Choosing a skill")
        # A small model routes by chance unless it sees the query's pictures, and is spared the skills' descriptions.
        menu = [] if self._config.synthesis == "decomposed" else [prompts.menu(self._context.skills)]
        prompt = [*menu, *self._context.images, prompts.route(self.example, names)]
        # As `choices`, names would be scored with the end token, and a small model ends on a capital and a full stop.
        either_case = "|".join(f"[{name[0]}{name[0].upper()}]{name[1:]}" for name in names)
        form = {"regex": rf" ?({either_case})\.?", "max_tokens": 48, "temperature": 0}
        text = yield from self._context.write(prompt, self._random, **form)
        if name := next((word for word in re.findall(r"\w+", text.lower()) if word in names), None):
            return str(name)
        raise UnusableError("The router named no skill.")

    def _draw(self, skill: Skill) -> Task[None]:
        prompt = prompts.spec(self.example, skill)
        # A spec should follow its description, so it is sampled less freely.
        form = {"schema": skill.schema, "max_tokens": _SPEC_TOKENS, "temperature": self._config.temperature / 2}
        for tried in range(self._config.repairs + 1):
            self.update(reason="Repairing the spec" if tried else "Writing the spec")
            text = yield from self._context.write([prompt], self._random, **form)
            try:
                self.update(spec=(spec := specs.parsed(text, skill.schema)))
                self.update(image=open_image(skill.draw(copy.deepcopy(spec))))
                return
            except Exception as error:  # whatever a renderer makes of a model's spec
                fault = _first_line(error)
            prompt = prompts.repair(self.example, skill, text, fault)
        raise UnusableError(f"Its spec could not be drawn: {fault}.")

    def _score(self, description: str) -> Task[int]:
        self.update(reason="With the critic")
        assert self.example.image is not None
        calls, seed = self._context.calls, self._random.getrandbits(31)
        self.update(score=(score := (yield from score_picture(calls, self.example.image, description, seed))))
        return score

    def _filter(self) -> Task[None]:
        example, config, context = self.example, self._config, self._context
        if not config.use_filter:
            return
        self.update(reason="Scoring its answer")
        # Unless it is asked to be brief, a model expects a sentence, and every short answer looks too hard.
        prompt = [example.image, prompts.answer(example)]
        c = yield from context.calls.confidence(f"{context.answer_prefix}{example.answer}", prompt)
        self.update(confidence=c)
        if c is None:
            raise UnusableError("Its answer's confidence is unknown.")
        if not config.in_band(c):
            side = f"hard: below {config.t_low:.3g}" if c < config.t_low else f"easy: above {config.t_high:.3g}"
            raise UnusableError(f"Too {side}.")


def _line(text: str, name: str) -> str:
    if not any(char.isalnum() for char in text):
        raise UnusableError(f"The model wrote no {name}.")
    return " ".join(text.split())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
