"""Several answers to one prompt: the distinct ones with their shares, those counted apart, and where they fork."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from nbkit.core.tokens import StopReason
from nbkit.results.display import view_of
from nbkit.results.forks import fork_tree
from nbkit.results.generation import Generation
from nbkit.results.intervals import interval
from nbkit.results.samples import Samples, vote_of
from nbkit.results.votes import CUT_OFF, said
from nbkit.views import markup
from nbkit.views.forks import tree_lines
from nbkit.views.markup import BLUE, GREY, QUIET, SMALL, View, block, counted, escape
from nbkit.views.pictures import beside, gallery
from nbkit.views.report_parts import footer_line, heading, headline, partial_note, quiet, report, time_fact

_SHOWN = 6
_FOLDED = 24
_MOST_CHARACTERS = 160
_MOST_NOTES = 3
_TIGHT = "padding-right:6px"
_FORKS = "Each row begins with the token at which its samples left the others."


@view_of(Samples)
def samples_view(samples: Samples, hints: Sequence[str] = ()) -> View:
    remarks = [*hints, *samples.notes, *_remarks(samples)]
    figures, verdict = _figures(samples), _verdict(samples)
    top = headline(figures) + block(escape(verdict), f"{SMALL};margin:6px 0")
    sections = [_groups(samples), _apart(samples), _forks(samples)]
    html = [markup.notes(remarks), beside(gallery(samples[0].images if samples else []), top)]
    html += [each for each, _ in sections]
    summary = ", ".join(f"{value} {name}" for name, value in figures.items())
    plain = [*remarks, f"{summary}\n{verdict}".strip(), *(each for _, each in sections)]
    temperature = samples[0].config.temperature if samples else None
    facts = [
        samples.seed is not None and f"seed {samples.seed}",
        temperature is not None and f"temperature {temperature:g}",
        samples.profile.generated_tokens is not None and counted(samples.profile.generated_tokens, "token"),
        time_fact(samples.profile),
    ]
    return report(html, plain, footer_line(samples.model, facts))


def _remarks(samples: Samples) -> list[str]:
    ended = sum(answer.stop_reason not in (StopReason.USER, StopReason.ERROR) for answer in samples)
    biased = " Short answers end first, so the shares favour them." if ended and not samples[0].config.choices else ""
    kept = partial_note(samples.profile.stop_reason, f"{ended:,} of {counted(samples.n, 'sample')} had ended.{biased}")
    own = Counter(note for answer in samples for note in answer.notes)
    return kept + [
        note if count == len(samples) else f"In {counted(count, 'sample')}: {note}"
        for note, count in own.most_common(_MOST_NOTES)
    ]


def _figures(samples: Samples) -> dict[str, str]:
    vote = vote_of(samples)
    figures = {} if vote.agreement is None else {"agreement": f"{vote.agreement:.0%}"}
    figures[f"distinct answer{'s' * (len(vote.groups) != 1)}"] = f"{len(vote.groups):,}"
    figures[f"sample{'s' * (len(samples) != 1)}"] = f"{len(samples):,}"
    return figures | ({"cut off": f"{samples.cut_off:,}"} if samples.cut_off else {})


def _verdict(samples: Samples) -> str:
    vote = vote_of(samples)
    if vote.winner is None:
        return "No sample has an answer to count."
    sentences = []
    if samples[vote.winner].stop_reason in CUT_OFF:
        sentences.append("No answer finished, so their beginnings are compared.")
    elif vote.voters < len(samples):
        sentences.append(f"The shares are of the {vote.voters:,} that can be counted.")
    largest = len(vote.groups[0])
    if largest == 1 < vote.voters:
        sentences.append("No two are the same. To compare only a part of each, use regroup(key).")
    elif (tied := sum(len(group) == largest for group in vote.groups)) > 1:
        sentences.append(f"{tied} answers tie, so the majority is the one that was drawn first.")
    elif vote.voters > 1 and not samples.notes:
        (low, high), _ = interval(np.arange(vote.voters) < largest)
        sentences.append(f"With many more samples, the first answer would have {low:.0%} to {high:.0%} (95% interval).")
    return " ".join(sentences)


def _groups(samples: Samples) -> tuple[str, str]:
    vote = vote_of(samples)
    if not vote.groups:
        return "", ""
    probs = _choice_probs(samples)
    keys, cells, lines = samples.key_values, list[list[str]](), []
    for group in vote.groups[: _SHOWN + _FOLDED]:
        answer, share = samples[group[0]], len(group) / vote.voters
        text = _clipped(said(answer)) if keys is None else _key_text(keys[group[0]])
        spellings = len({said(samples[at]) for at in group})
        if keys is not None:
            aside = f"as in: {_clipped(said(answer))}"
        elif answer.answer in probs:
            aside = f"probability {probs[answer.answer]:.1%}"
        else:
            aside = f"in {spellings:,} spellings" if spellings > 1 else ""
        bar = markup.bar(share, GREY if cells else BLUE)
        cells.append([f"<b>{share:.0%}</b>", quiet(f"{len(group):,}"), bar, f"{escape(text)}  {quiet(escape(aside))}"])
        lines.append([f"{share:4.0%}", f"{len(group):,}", f"{text}  ({aside})" if aside else text])
    widths, more = ["44px", "40px", "16%", "auto"], len(vote.groups) - _SHOWN
    html, plain = markup.table(cells[:_SHOWN], cell=_TIGHT, widths=widths), markup.aligned(lines[:_SHOWN])
    if more > 0:
        rest = markup.table(cells[_SHOWN:], cell=_TIGHT, widths=widths)
        rest += block(f"and {more - _FOLDED:,} more, in groups", QUIET) if more > _FOLDED else ""
        html += markup.fold(counted(more, "more answer"), rest)
        plain += f"\nand {counted(more, 'more answer')}"
    return html, plain


def _choice_probs(samples: Samples) -> dict[str, float]:
    """A mean, since each sample may have had another thought before it."""
    scored = [answer.choice_probs for answer in samples if answer.choice_probs]
    return {choice: fmean(each.get(choice, 0) for each in scored) for choice in (scored[0] if scored else ())}


def _apart(samples: Samples) -> tuple[str, str]:
    counted_ones = {at for group in vote_of(samples).groups for at in group}
    by_cause: dict[str, list[Generation]] = {}
    for at, answer in enumerate(samples):
        if at not in counted_ones:
            by_cause.setdefault(_cause(answer), []).append(answer)
    html, lines = "", []
    for cause, answers in by_cause.items():
        lines.append(line := f"{len(answers):,} {cause}")
        texts = Counter(_clipped(said(answer) or answer.thinking or "") for answer in answers)
        rows = [[quiet(f"{count:,}"), escape(text)] for text, count in texts.most_common(_SHOWN)]
        html += markup.fold(line, markup.table(rows, "margin-left:14px", widths=["46px", "auto"]))
    return (heading("Counted apart") + html, "\n".join(["Counted apart:", *lines])) if lines else ("", "")


def _cause(answer: Generation) -> str:
    causes = {
        StopReason.LENGTH: "cut off at max_tokens. Raise it to count such answers.",
        StopReason.CONTEXT: "cut off by a full context. Load the model with a larger n_ctx.",
        StopReason.USER: "interrupted",
        StopReason.ERROR: "failed",
    }
    return causes.get(answer.stop_reason) or ("with no whole answer" if answer.incomplete else "with no key")


def _forks(samples: Samples) -> tuple[str, str]:
    """Choices are picked whole, so they do not fork."""
    if not samples or samples[0].config.choices or not (root := fork_tree(samples)).children:
        return "", ""
    html, plain = tree_lines(root, samples)
    about = _FORKS
    if any(branch.probability is not None for branch in root.children):
        constraint = samples[0].config.constraint
        about += " Its probability is the model’s own, before temperature"
        about += f", among the tokens that the {constraint} allows." if constraint else "."
    if any(answer.thinking is not None for answer in samples):
        about += " Thoughts are left out, and a probability is the mean over them."
    return heading("Where they fork") + html + block(about, f"{QUIET};margin-top:6px"), f"Where they fork:\n{plain}"


def _key_text(key: object) -> str:
    return (
        _clipped(key)
        if isinstance(key, str)
        else _clipped(reprlib.repr(key.item() if isinstance(key, np.generic) else key))
    )


def _clipped(text: str) -> str:
    line = markup.visible(" ".join(text.split())[: _MOST_CHARACTERS + 1]) or "(empty)"
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}…"
