"""A model for the widgets' tests, which does what its text last told it to."""

import re
import time
from pathlib import Path

import numpy as np

from tests.support.scripted import CHAT, END, ByteVocabulary, ScriptedEngine

PUPPET = "import nbkit\nfrom tests.support.puppet import puppet\nllm = puppet()"
_SAYS = {"silent": "", "blank": " \n", "think": "<think>Hm", "split": "é€", "fail late": "ok", "fail": "", "hang": "ok"}


def puppet():
    """It answers "Turn N.", unless the last turn has an order in brackets.

    `(endless)` gives random letters that depend on the whole history. `(fail)` and `(fail late)` raise.
    `(hang)`, `(wait)` and `(split)` stall until there is a file called "go on": after two tokens, before any, and
    inside a character.
    """
    vocabulary = ByteVocabulary(chat_template=CHAT)

    def logits(history, _):
        text = bytes(history)
        turn = text.rpartition(b"[user]")[2]
        order = "".join(re.findall(r"\(([a-z ]+)\)", turn.decode(errors="replace"))[-1:])
        said = re.split(rb"\[assistant\]|\([a-z ]+\)", turn)[-1]
        row = np.full(vocabulary.size, -np.inf)
        if order == "endless":
            row[97:123] = np.random.default_rng(history).normal(size=26)
            return row
        whole = _SAYS.get(order, f"Turn {text.count(b'[user]')}.").encode()
        if order.startswith("fail") and said == whole:
            raise RuntimeError("on fire")
        if len(said) == {"hang": 2, "wait": 0, "split": 3}.get(order):
            _wait_for(Path("go on"))
        row[:] = 0
        row[whole[len(said)] if whole.startswith(said) and said != whole else END] = 30
        return row

    return ScriptedEngine(vocabulary, logits, n_ctx=300).llm()


def _wait_for(flag):
    while not flag.exists():
        time.sleep(0.02)
    flag.unlink()


def send(playground, text):
    """Replace what is in the box with key presses, and press Enter."""
    keyboard = playground.page.keyboard
    playground.get_by_label("Your message").click()
    keyboard.press("ControlOrMeta+A")
    keyboard.press("Delete")
    for number, line in enumerate(text.split("\n")):
        if number:
            keyboard.press("Shift+Enter")
        keyboard.type(line)
    keyboard.press("Enter")


def say(playground, text):
    """Send a message, and wait until its answer is in the chat."""
    from playwright.sync_api import expect  # a kernel imports this module too

    cards = playground.locator(".nbkit-history .nbkit")
    expect(playground.get_by_role("button", name="Send")).to_be_enabled()
    before = cards.count()
    send(playground, text)
    expect(cards).to_have_count(before + 2)
    expect(playground.get_by_role("button", name="Send")).to_be_enabled()
