"""Makes llama.cpp die of SIGILL in every Python process that has this folder on its path, as a bad build does.

NBKIT_TEST_ILLEGAL says when: at `import`, in `any` decode, or with repacked weights in a `prompt` or a single `token`.
"""

import os
import resource
import signal

import llama_cpp

_WHEN = os.environ["NBKIT_TEST_ILLEGAL"]
_load, _decode = llama_cpp.llama_model_load_from_file, llama_cpp.llama_decode
_repacked = False


def _die():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGILL)


def load(path, params):
    global _repacked
    _repacked = params.use_extra_bufts
    return _load(path, params)


def decode(context, batch):
    if _WHEN == "any" or (_repacked and ("prompt" if batch.n_tokens > 1 else "token") == _WHEN):
        _die()
    return _decode(context, batch)


if _WHEN == "import":
    _die()
for _module in (llama_cpp, llama_cpp.llama_cpp):
    _module.llama_model_load_from_file, _module.llama_decode = load, decode
