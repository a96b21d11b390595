"""Everything that SIMIT says to the model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nbkit.simit.result import Example
from nbkit.simit.skill import Skill

KINDS = (
    "counting things",
    "colors",
    "positions",
    "what an object is",
    "an action",
    "written text",
    "a fact, to be answered yes or no",
    "a comparison between two things",
    "the scene as a whole",
)
_MOST_AVOIDED = 8


def triplets(kinds: Sequence[str | None], asked: Sequence[str]) -> str:
    about = "".join(f" Example {number} is about {kind}." for number, kind in enumerate(kinds, 1) if kind)
    return (
        f"Invent {len(kinds)} solved example(s) for pictures of the same kind as this one. Each has a question, its "
        f"answer in a few words, and a description of a new picture in which that answer is right.{about}"
        f'{_avoiding(asked)}\nReply in JSON: {{"examples": [{{"question": ..., "answer": ..., "description": ...}}]}}'
    )


def question(kind: str | None, asked: Sequence[str]) -> str:
    """What has been asked goes first: a small model answers whatever question a prompt ends in."""
    topic = f" Ask about {kind}." if kind else ""
    return f"{_avoiding(asked)}\nWrite one short question about this picture.{topic}".strip()


def answer(example: Example) -> str:
    return f"{example.question}\nGive a very brief answer."


def description(example: Example) -> str:
    return f"{_solved(example)}\nDescribe, in one sentence, a picture like this one in which that answer is right."


def menu(skills: Mapping[str, Skill | None]) -> str:
    return "".join(f"{name}: {skill.description if skill else 'a photograph'}\n" for name, skill in skills.items())


def route(example: Example, names: Sequence[str]) -> str:
    return f"{example.description}\nWhat kind of picture is this? Options: {', '.join(names)}."


def spec(example: Example, skill: Skill) -> str:
    """A small model learns more from a skill's examples than from its schema."""
    if not skill.examples:
        return _spec_from_schema(example, skill)
    shown = "".join(f"Picture: {words}\nJSON: {json.dumps(spec)}\n\n" for words, spec in skill.examples.items())
    return (
        f"Write the JSON that draws each picture. This must hold in the last one:\n{_solved(example)}\n\n"
        f"{shown}Picture: {example.description}\nJSON:"
    )


def repair(example: Example, skill: Skill, written: str, fault: str) -> str:
    return f"{_spec_from_schema(example, skill)}\n\nYou wrote: {written}\nThat failed: {fault}. Write it again, mended."


def critic(description: str) -> str:
    """Asked whether a picture matches a description, a small model says yes to most."""
    return f"{description}\nIs that true? Answer yes or no."


def revision(example: Example) -> str:
    return (
        f"{_solved(example)}\nThis picture was meant to show: {example.description}\nIt does not. "
        "Rewrite the description in one sentence that is easier to draw, and in which the answer is still right."
    )


def in_context(examples: Sequence[Example], query: Sequence[Any]) -> list[Any]:
    """One user turn: each example's picture, question and answer, and then the query."""
    return [*(part for example in examples for part in (example.image, f"{_solved(example)}\n\n")), *query]


def _spec_from_schema(example: Example, skill: Skill) -> str:
    return (
        f"A tool draws {skill.description}. It takes JSON with this schema:\n{json.dumps(skill.schema)}\n\n"
        f"{_solved(example)}\nPicture: {example.description}\nWrite the JSON that draws this picture."
    )


def _solved(example: Example) -> str:
    return f"Question: {example.question}\nAnswer: {example.answer}"


def _avoiding(asked: Sequence[str]) -> str:
    return f" Do not ask any of these again: {' '.join(asked[-_MOST_AVOIDED:])}" if asked else ""
