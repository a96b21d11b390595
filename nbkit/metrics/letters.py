"""Which option a free-form answer to a multiple-choice question means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

_CONTEXT = 80
_MARKED = re.compile(r"\\boxed|<answer>|<\|begin_of_box\|>")
_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\(?=[()\[\] ])|</?(?:answer|b|strong|p)>|[*`${}\"“”]")
_ALONE = re.compile(r"[\s(\['#>-]*([A-Za-z])[\s)\]'.:!。]*")
_NEXT_QUESTION = re.compile(r"\n ?(?:Question|Q)(?: ?\d+)?:")
_EXPLAINED = re.compile(r"(?i).*\n+(?:explanation|reason|rationale|because|why|here's why)")
_SECOND_THOUGHT = re.compile(
    r"(?i)\b(?:wait|actually|on second thoughts?|on reflection|correction|sorry|i mean|no(?=,))\b"
)

_NOUN = r"(?i:(?:the (?=letter))?(?:option|choice|letter|answer|alternative)s? )"
_ALPHA = r"A-Za-zÀ-ɏ\d"
# Not the pronoun, an article that opens a sentence, or part of a name such as vitamin C.
_NO_NOUN = "is|isn't|was|and|or|nor|because|since|seems|fits|rather|instead|remains|would|does|can"
_WORD = rf"(?:I|(?:^|(?<=[.!?:] ))A) (?!(?:{_NO_NOUN})\b)[a-zA-Z\d]"
_NAMES = ("vitamin", "hepatitis", "plan", "type", "group", "point", "figure", "grade", "degrees")
_CAPITAL = (
    "".join(f"(?<!(?i:{name}) )" for name in _NAMES)
    + rf"(?<![{_ALPHA}/°&])(?<![{_ALPHA}][.'-])(?!{_WORD})[A-Z](?![{_ALPHA}/+#&]|['.-][{_ALPHA}])"
)
_SMALL = rf"(?<![{_ALPHA}'/.])(?<![{_ALPHA}]\()[a-z](?=[)\]]|[.,!]?$|[.,] | is\b| because\b)"
_ITEM = rf"{_NOUN}?[(\[']?(?:{_CAPITAL}|{_SMALL})[)\]']?"
# In "it is B, A is wrong", the A begins a clause of its own.
_JOINED = rf",? n?or {_ITEM}|(?:, ?|,? and | & ){_ITEM}(?![)\]']? (?:is|was|seems|does|has)(?:n't)?\b)"
_GROUP = re.compile(rf"{_ITEM}(?:{_JOINED}){{0,25}}", re.MULTILINE)

_HEDGES = r"(?:(?:\w+ly|also|therefore|thus|then|indeed|still|most|both|all|either|just),? ){0,3}"
_IS = (
    rf"(?:is|are|was|seems?|appears?|looks?|(?:would|must|should|will|can|may|might) {_HEDGES}be|has to be)(?: to be)?"
)
_RIGHT = r"(?:correct|right|best|final|better|closest|most \w+)"
_WRONG = r"(?:wrong|incorrect|false|invalid|unlikely|impossible|implausible|ruled out|eliminated|excluded|rejected)"
_PICK = r"(?:choose|chose|pick|select|say|guess|go with|going with|go for|prefer|opt for|vote for|lean towards?)"
_KIND = r"(?:answer|option|choice|letter|one|response|statement)"
_ABROAD = r"antwort|réponse|respuesta|resposta|risposta|ответ"


def _before(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern})[\s:=(\[>—–,-]*\Z", re.IGNORECASE)


_DENYING = _before(
    rf"(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor) {_HEDGES}"
    rf"(?:(?:\w+ to )?be|{_PICK}|(?:think|believe)(?: that)?)? ?"
    r"(?:it's|it is|the (?:\w+ )?answer is|the answer)?(?= ?\Z)"
    r"|\bnot:|\bunlikely to be|\bdoubt it(?:'s| is)"
    r"|\b(?:rul(?:e[sd]?|ing) out|(?:eliminat|exclud)(?:e[sd]?|ing)|(?:reject|discard)(?:s|ed|ing)?|rather than"
    r"|instead of|unlike|other than|except|anything but"
    r"|(?:better|more \w+) than|as opposed to|distractors?(?: are)?)(?=(?: ?:\s*| ?)\Z)"
    rf"|\b(?:wrong|incorrect)(?: (?:answer|option|choice)s?(?: {_IS})?(?!\n)|(?=:))|不是|不选|排除"
)
_SUPPOSING = re.compile(
    r"(?i)\b(?:if|whether|although|while|suppose|assum(?:e|ing)|m(?:ight|ay) (?:think|say))\b[^.,;:!?\n]*\Z"
)
_STATING = _before(
    rf"\b(?:(?<!your )answer(?: to (?:the|this|your) question| here| choice)?|verdict"
    rf"|{_RIGHT} {_KIND}|my (?:choice|pick|guess))"
    rf"(?:,? {_HEDGES}{_IS},? ?{_HEDGES}| ?(?=[:=\n—–-]))"
    rf"|\b(?:{_ABROAD})(?: \w+)?(?: (?:ist|lautet|est|es|é|è)(?: la)?|(?= ?:))|答案[是为]?|答えは|正解は|정답은?|故选"
)
_CONCLUDING = _before(r"\b(?:conclusion|solution|result|decision|prediction|selection|ans|final)(?: is|(?= ?[:=\n]))")
_PICKING = _before(
    rf"\b(?:{_PICK}|it's|it {_IS}|leaves|leaving|choice:|selected:|correct:)(?: us with)? ?{_HEDGES}"
    r"|\b(?:so|therefore|thus|hence)(?=,? \Z)"
)
_ITS_TEXT = r"(?: \([^()\n]{1,50}\)|, [^,.\n]{1,50},)?"
_DENIED = re.compile(
    rf"{_ITS_TEXT} {_HEDGES}(?:{_IS} {_HEDGES}(?:(?:the |an? )?{_WRONG}|not|out|a distractor)\b"
    rf"|(?:is|are|was|does|do|ca|could|would|wo)n't|(?:can|does |do |could |would )not\b|fails?\b)"
    rf"|\? No\b|\. is (?:{_WRONG}|not)\b"
    r"|[^\n]{2,60}?(?:(?: [(—–-]|:) ?(?:incorrect|wrong)[).]*$|[✗✘❌])",
    re.IGNORECASE | re.MULTILINE,
)
_PICKED = re.compile(
    rf"{_ITS_TEXT} {_HEDGES}(?:{_IS} {_HEDGES}(?:(?:the|my) (?:only )?)?(?:{_RIGHT}|answer)\b|(?:fits|best)\b)"
    r"|(?:[^\n]{0,60}?[(:.—–-])? ?(?:(?:this is )?correct\b(?=[).!,]|$)|[✓✔✅])",
    re.IGNORECASE | re.MULTILINE,
)
_ENDS = re.compile(r"[.!]?(?:\n|\Z)|[.!] ")
_LIST_GOES_ON = re.compile(r".*\n+[ (•-]*B[.):]")
_LINE_START = re.compile(r"(?:\A|\n)[ #>•-]*\Z")
_LABEL_END = re.compile(r"[.:](?:\s|\Z)| [—–-] |,? (?:because|since) ")


class _Role(Enum):
    STATED = auto()
    PICKED = auto()
    LABEL = auto()
    NAMED = auto()
    DENIED = auto()


class _Mention(NamedTuple):
    letters: set[str]
    role: _Role
    at: int


def letter(text: str) -> str | None:
    """The option's letter as a capital, or `None` if the text names none, or several alike."""
    text = unicodedata.normalize("NFKC", text.rpartition("</think>")[2])
    text = _MARKED.sub(" answer: ", text).replace("’", "'").replace("_", " ")
    text = re.sub(r"[^\S\n]+", " ", _DECORATION.sub("", text.replace("\r\n", "\n"))).replace(" \n", "\n").strip()
    first, *rest = _NEXT_QUESTION.split(text, maxsplit=1)
    return _meant(first) or (_meant(text) if rest else None)


def _meant(text: str) -> str | None:
    mentions = list(_mentions(text))
    alone = _ALONE.fullmatch(text.partition("\n")[0])
    found = {alone[1].upper()} if alone else _decided(mentions, explained=bool(_EXPLAINED.match(text)))
    if doubts := [each.end() for each in _SECOND_THOUGHT.finditer(text)]:
        later = [each for each in mentions if each.at >= doubts[-1]]
        if _with(later, _Role.STATED) or _with(later, _Role.PICKED) or found & _with(later, _Role.DENIED):
            found = _decided(later)
    return found.pop() if len(found) == 1 else None


def _decided(mentions: list[_Mention], *, explained: bool = False) -> set[str]:
    """An opening label is the answer, unless it only begins a list of the options."""
    if stated := [each for each in mentions if each.role is _Role.STATED]:
        return stated[-1].letters
    labels = [each for each in mentions if each.role is _Role.LABEL]
    if labels and labels[0].at == 0 and (labels[0].letters != {"A"} or explained):
        return labels[0].letters
    denied = _with(mentions, _Role.DENIED)
    if picked := _with(mentions, _Role.PICKED) - denied:
        return picked
    if len(labelled := _with(labels, _Role.LABEL) - denied) == 1:
        return labelled
    closing = [each for each in mentions if not labels or each.at > labels[-1].at]
    return {each for each in _with(closing, _Role.NAMED) - denied if each <= "J"}


def _with(mentions: list[_Mention], role: _Role) -> set[str]:
    return {letter for each in mentions if each.role is role for letter in each.letters}


def _mentions(text: str) -> Iterator[_Mention]:
    for group in _GROUP.finditer(text):
        start, end = group.span()
        role = _role(text[max(0, start - _CONTEXT) : start], group[0], text[end : end + _CONTEXT])
        letters = re.findall(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])", group[0])
        # A small letter is more often a variable, unless it is set off as an option.
        if not letters[0].islower() or role is _Role.STATED or len(group[0]) > 1 or (start, role) == (0, _Role.LABEL):
            yield _Mention({each.upper() for each in letters}, role, start)


def _role(before: str, group: str, after: str) -> _Role:
    if _DENYING.search(before):
        return _Role.DENIED
    supposed = _SUPPOSING.search(before) or after.startswith("?")
    # Under the heading "Answer", a model may go through the options one by one.
    reviewing = _LINE_START.search(before) and (_DENIED.match(after) or ("A" in group and _LIST_GOES_ON.match(after)))
    concluding = _CONCLUDING.search(before) and (group[-1] in ")]" or _ENDS.match(after))
    if not supposed and not reviewing and (_STATING.search(before) or concluding):
        return _Role.STATED
    if _DENIED.match(after):
        return _Role.DENIED
    if supposed:
        return _Role.NAMED
    if group.lower().startswith("answer") and _ENDS.match(after) and not re.search(r"[a-z] \Z", before):
        return _Role.STATED
    picking = _PICKING.search(before)
    if _PICKED.match(after) or (picking and not after.startswith((" is", " has", " would", " ="))):
        return _Role.PICKED
    return _Role.LABEL if _LINE_START.search(before) and (group[-1] in ")]" or _LABEL_END.match(after)) else _Role.NAMED
