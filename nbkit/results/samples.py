"""Several answers to one prompt."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

from nbkit.core import checks
from nbkit.core.identity import ModelInfo
from nbkit.results.codec import Codec, to_json
from nbkit.results.forks import fork_tree
from nbkit.results.generation import Generation, generation_from_json, generation_to_json, messages_of
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result, load_as
from nbkit.results.stored_arrays import exactly
from nbkit.results.votes import CUT_OFF, Vote, answer_keys, calls_key, ending, said, vote, voters

if TYPE_CHECKING:
    import pandas as pd

_OF_THE_PROMPT = ("model", "prompt", "prompt_data", "prompt_ids")
_WITH_MEDIA = ("messages", "images", "audio")

Key = Callable[[Generation], object]


def _to_json(answers: Sequence[Generation]) -> list[dict[str, Any]]:
    """What the prompt decides is stored with the first only."""
    stored = list(map(generation_to_json, answers[:1]))
    for answer in answers[1:]:
        later = generation_to_json(replace(answer, images=[], audio=[], _messages=None))
        shared = {*_WITH_MEDIA, *(name for name in _OF_THE_PROMPT if later[name] == stored[0][name])}
        stored.append({name: value for name, value in later.items() if name not in shared})
    return stored


def _from_json(data: object) -> tuple[Generation, ...]:
    """Later answers share the first one's objects, so that a long prompt is in memory once."""
    answers = list(map(generation_from_json, (stored := exactly(list, data))[:1]))
    blank = {"model": to_json(ModelInfo(source="", backend=""), ModelInfo), "prompt": "", "prompt_ids": None}
    for later in stored[1:]:
        first = answers[0]
        shared = {name: getattr(first, name) for name in ("model", "prompt", "prompt_ids") if name not in later}
        answer = generation_from_json(blank | later)
        answers.append(replace(answer, **shared, images=first.images, audio=first.audio, _messages=messages_of(first)))
    return tuple(answers)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Samples(Result, Sequence[Generation], format="samples"):
    """Several answers to one prompt, as a sequence of `Generation`. `LLM.sample` returns it.

    A notebook shows the distinct answers with their shares, and where they fork. Only finished answers are grouped.
    If none finished, as with a base model, those that were cut off are grouped instead.

    Attributes:
        generations: The answers, in the order of their seeds.
        n: How many were asked for. After an interrupt, there may be fewer.
        seed: The seed from which theirs derive. Pass it again to repeat the run.
        model: The `ModelInfo` of the model that ran.
        profile: The time and the tokens of all samples together, and why the run ended.
        notes: Remarks that are shown with the result.
        key_values: What `key` gave for each sample, or `None` if there was no `key`.

    Examples:
        >>> samples = llm.sample("Is ice cold?", n=5, choices=["Yes", "No"], seed=0)
        >>> len(samples), samples[0].text in ("Yes", "No")
        (5, True)
    """

    generations: tuple[Generation, ...] = field(metadata={"codec": Codec(_to_json, _from_json)})
    n: int
    seed: int | None
    model: ModelInfo
    profile: ProfilingData = field(default_factory=ProfilingData)
    notes: tuple[str, ...] = ()
    key_values: tuple[object, ...] | None = None
    _vote: Vote

    def __len__(self) -> int:
        return len(self.generations)

    @overload
    def __getitem__(self, index: int) -> Generation: ...

    @overload
    def __getitem__(self, index: slice) -> list[Generation]: ...

    def __getitem__(self, index: int | slice) -> Generation | list[Generation]:
        return list(self.generations[index]) if isinstance(index, slice) else self.generations[index]

    @property
    def groups(self) -> pd.DataFrame:
        """The distinct answers as a DataFrame, the largest group first, and on a tie the one that was drawn first.

        It has `answer` (as the group's first sample wrote it), `count`, and `share` (of the samples in all groups).
        With a `key`, it also has `key`.

        Examples:
            >>> llm.sample("1, 2, 3,", n=4, raw=True, regex=" 4").groups.to_dict("records")
            [{'answer': ' 4', 'count': 4, 'share': 1.0}]
        """
        import pandas as pd

        groups = self._vote.groups
        counts = pd.Series(map(len, groups), dtype="int64")
        answers = pd.Series([said(self[group[0]]) for group in groups], dtype=str)
        frame = pd.DataFrame({"answer": answers, "count": counts, "share": counts / self._vote.voters})
        if self.key_values is not None:
            frame["key"] = pd.Series([self.key_values[group[0]] for group in groups], dtype=object)
        return frame

    @property
    def majority(self) -> str | None:
        """The commonest answer, which is the first of `groups`; or `None` if no sample has an answer.

        Examples:
            >>> llm.sample("What is the capital of France?", n=5, choices=["Paris", "Rome"], seed=0).majority
            'Paris'
        """
        return None if self._vote.winner is None else said(self[self._vote.winner])

    @property
    def agreement(self) -> float | None:
        """The share of `majority`, from 0 to 1; or `None` if no sample has an answer.

        Examples:
            >>> llm.sample("1, 2, 3,", n=4, raw=True, regex=" 4").agreement
            1.0
        """
        return self._vote.agreement

    @property
    def cut_off(self) -> int:
        """How many samples ran into `max_tokens` or the end of the context.

        Examples:
            >>> llm.sample("Tell me a story.", n=3, min_tokens=2, max_tokens=2).cut_off
            3
        """
        return sum(answer.stop_reason in CUT_OFF for answer in self)

    @property
    def forks(self) -> pd.DataFrame:
        """Where the answers part, as a DataFrame with a row for each way on from each fork. Thoughts are left out.

        It has `position` (in the answer's tokens), `before` (the text so far), `token` (empty where answers end),
        `count` (the samples that took it) and `probability` (the model's own, or among the tokens that a regex,
        schema or grammar allowed).

        Examples:
            >>> samples = llm.sample("Toss a coin.", n=8, regex="It is (heads|tails)", temperature=5, seed=0)
            >>> list(samples.forks)
            ['position', 'before', 'token', 'count', 'probability']
        """
        import pandas as pd

        root, *branches = fork_tree(self).walk()
        so_far, rows = {root: root.text}, []
        for branch in branches:
            before = so_far[branch.parent or root]
            so_far[branch] = before + branch.text
            token = branch.tokens[0].text if branch.tokens else ""
            rows.append((branch.start, before, token, len(branch.members), branch.probability))
        kinds = {"position": "int64", "before": "str", "token": "str", "count": "int64", "probability": "float64"}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    def regroup(self, key: Key | None) -> Samples:
        """The same samples, grouped in another way. No model is needed.

        Args:
            key: A function from a `Generation` to what is compared. Where it gives `None`, the sample is left out.
                Without a function, answers are compared as by default.

        Examples:
            >>> samples = llm.sample("Give a PIN.", n=4, regex="[0-9]{4}")
            >>> samples.regroup(lambda gen: len(gen.answer)).groups[["key", "count"]].values.tolist()
            [[4, 4]]
        """
        check_key(key)
        if key is None:
            return replace(self, key_values=None, _vote=default_vote(self))
        keys = tuple(key(answer) if answer is not None else None for answer in _voting(self))
        return replace(self, key_values=keys, _vote=vote(keys))

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each sample.

        Returns:
            The columns `answer`, `group` (its row in `groups`; missing if it is counted apart), `confidence`,
            `stop_reason`, `generated_tokens` and `seed`.

        Examples:
            >>> samples = llm.sample("1, 2, 3,", n=2, raw=True, regex=" 4")
            >>> samples.to_frame()[["answer", "group"]].values.tolist()
            [[' 4', 0], [' 4', 0]]
        """
        import pandas as pd

        group_of = {member: number for number, group in enumerate(self._vote.groups) for member in group}
        columns: dict[str, tuple[Any, list[Any]]] = {
            "answer": (str, list(map(said, self))),
            "group": ("Int64", [group_of.get(at) for at in range(len(self))]),
            "confidence": (float, [answer.confidence for answer in self]),
            "stop_reason": (str, [answer.stop_reason.value for answer in self]),
            "generated_tokens": ("Int64", [answer.profile.generated_tokens for answer in self]),
            "seed": ("UInt64", [answer.seed for answer in self]),
        }
        return pd.DataFrame({name: pd.Series(values, dtype=kind) for name, (kind, values) in columns.items()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Samples:
        """Read what `save` wrote. No model is needed.

        Args:
            path: The JSON file.

        Examples:
            >>> llm.sample("1, 2, 3,", n=2, raw=True, regex=" 4").save("samples.json")
            >>> nbkit.Samples.load("samples.json").majority
            ' 4'
        """
        return load_as(cls, path)

    def _check(self) -> None:
        groups, keys = self._vote.groups, self.key_values
        members = [at for group in groups for at in group]
        fitting = all(groups) and len(set(members)) == len(members) and all(0 <= at < len(self) for at in members)
        if not fitting or (keys is not None and len(keys) != len(self)):
            raise ValueError("its groups do not fit its samples")

    def __repr__(self) -> str:
        agreed = "" if self.agreement is None else f": {self.agreement:.0%} say {reprlib.repr(self.majority)}"
        return f"<Samples of {len(self):,}{agreed}>"


def check_key(key: object) -> None:
    if key is not None and not callable(key):
        checks.refuse("key", "a function of a Generation, such as lambda gen: gen.answer.split()[-1]", key)


def vote_of(samples: Samples) -> Vote:
    return samples._vote  # noqa: SLF001


def default_vote(answers: Sequence[Generation]) -> Vote:
    voting = _voting(answers)
    keys = answer_keys([None if each is None else each.answer for each in voting], answers[0].config) if answers else []
    calls = [each.tool_calls if each else [] for each in voting]
    return vote([calls_key(made) if made else key for made, key in zip(calls, keys, strict=True)])


def _voting(answers: Sequence[Generation]) -> list[Generation | None]:
    counts = voters(list(map(ending, answers)))
    return [answer if counted else None for answer, counted in zip(answers, counts, strict=True)]
