"""Running the engines' converters in forks of one process, since a new one spends seconds on importing torch."""

import importlib
import multiprocessing
import os
import tempfile
from contextlib import contextmanager
from unittest import mock

from transformers.models.auto import tokenization_auto

from nbkit.processes import child
from tests.support.kernel import ROOT

_PRELOADED = ["torch", "transformers.modeling_utils", __name__]


@contextmanager
def forked_converters():
    context, start_anew = multiprocessing.get_context("forkserver"), child.run
    context.set_forkserver_preload(_PRELOADED)

    def run(script, function, *arguments, **options):
        if not ("--outfile" in arguments or "onnxruntime_genai.models.builder" in arguments):
            return start_anew(script, function, *arguments, **options)
        module = ".".join(script.relative_to(ROOT).with_suffix("").parts)
        with tempfile.NamedTemporaryFile("r") as log:
            fork = context.Process(target=_call, args=(module, function, arguments, options["env"], log.name))
            fork.start()
            fork.join()
            if fork.exitcode:
                raise child.ChildError(fork.exitcode, [line.strip() for line in log if line.strip()])
        return None

    with mock.patch.object(child, "run", run):
        yield


def _call(module, function, arguments, env, log):
    os.environ.update(env)
    # The tiny Qwen3.5 borrows a tokenizer that llama.cpp knows. transformers would split its text as Qwen does.
    tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.discard("qwen3_5")
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    getattr(importlib.import_module(module), function)(None, *arguments)
