"""Run as a script: evaluates expressions under a 2 GB memory cap, and prints what became of each."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

CAP = 2 * 10**9


def outcomes(setup, expressions):
    """For each name in `expressions`, the value as text, or the error's class and message."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps([setup, expressions]),
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return dict(map(json.loads, done.stdout.splitlines()))


def is_refusal(outcome, pattern):
    return bool(re.match(rf"(Input|Load|Engine|Refused|TemplateLimit)Error: .*{pattern}", outcome))


if __name__ == "__main__":
    setup, expressions = json.load(sys.stdin)
    exec(setup, names := {})
    # Not the address space, of which threads reserve much on a machine with many cores.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    for name, expression in expressions.items():
        try:
            outcome = str(eval(expression, names))
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([name, outcome[:1000]]), flush=True)
