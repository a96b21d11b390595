"""Running the engines' converters in forks of one process, since a new one spends seconds on importing torch."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from transformers.models.auto import tokenization_auto

from nbkit.backends import children

_PRELOADED = ["torch", "transformers.modeling_utils", __name__]


@contextmanager
def forked_converters():
    context, start_anew = multiprocessing.get_context("forkserver"), children.run
    context.set_forkserver_preload(_PRELOADED)

    def run(command, on_line=None, env=None):
        arguments = list(map(str, command[1:]))
        if not ("--outfile" in arguments or "onnxruntime_genai.models.builder" in arguments):
            return start_anew(command, on_line, env)
        with tempfile.NamedTemporaryFile("r") as log:
            child = context.Process(target=_as_main, args=(arguments, dict(env or {}), log.name))
            child.start()
            child.join()
            return children.Outcome(child.exitcode, [line.strip() for line in log if line.strip()])

    with mock.patch.object(children, "run", run):
        yield


def _as_main(arguments, env, log):
    os.environ.update(env)
    # The tiny Qwen3.5 borrows a tokenizer that llama.cpp knows. transformers would split its text as Qwen does.
    tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.discard("qwen3_5")
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")
