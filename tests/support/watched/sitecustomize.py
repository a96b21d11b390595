"""For Ray's processes in the tests: refuses and logs any address but loopback, and logs each load of a model."""

import os
import sys
import threading

_LOOPBACK = (None, "", "127.0.0.1", "::1", "localhost")


def _log(line):
    with open(os.environ["NBKIT_TEST_LOG"], "a") as log:  # noqa: PTH123
        print(line, file=log)


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in _LOOPBACK:
        _log(f"outside {host}")
        raise OSError(f"{host} is not loopback")


def _thread_started(*_):
    sys.setprofile(None)
    if threading.current_thread().name == "nbkit-engine":  # one for each model that is loaded
        _log(f"load {os.getpid()}")
        _log(f"gpus {os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'}")


sys.addaudithook(_watch)
threading.setprofile(_thread_started)
