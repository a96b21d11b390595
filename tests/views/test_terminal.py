"""Terminal IPython, as a terminal emulator shows it."""

import os
import re
import signal
import sys

import pexpect
import pyte

from tests.support.reference import QUESTION, SMOL


def test_an_answer_streams_stops_and_is_left_once(tmp_path):
    screen = pyte.Screen(60, 40)
    stream = pyte.Stream(screen)
    env = {**os.environ, "IPYTHONDIR": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
    command = ["-m", "IPython", "--no-banner", "--ext", "nbkit"]

    def shown():
        return " ".join("".join(screen.display).split())

    def wait_for(pattern):
        while not (found := re.search(pattern, shown())):
            stream.feed(shell.read_nonblocking(65536, timeout=120))
        return found

    def heed_interrupts():  # a job in the background hands down an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"env": env, "dimensions": (40, 60), "encoding": "utf-8", "preexec_fn": heed_interrupts}
    with pexpect.spawn(sys.executable, command, **options) as shell:
        wait_for(r"In \[1\]")
        shell.send(f"%model {SMOL} --backend llama_cpp\r")
        wait_for(r"In \[2\]")
        shell.send(f"%%generate --profile -t 0 --min-tokens 4000 -n 4000\r{QUESTION}\r\r\r")
        start = wait_for(r"\.\.\.: (The .{20}).* \d\d+ tokens ·.*generating…")[1]
        shell.sendintr()
        wait_for("KeyboardInterrupt")
        assert (shown().count(start), shown().count("interrupted (user)")) == (1, 1)
        assert "generating…" not in shown()
        assert "prefill" in shown()
