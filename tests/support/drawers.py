"""Drawing functions for SIMIT's child process, which imports them by name."""

import os
import signal
import threading
import time

from PIL import Image


def signed(spec):
    picture = Image.new("RGB", (1, 1))
    picture.info["pid"] = os.getpid()
    return picture


def hangs(spec):
    threading.Event().wait()


def interrupts(spec):
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(2)
    return signed(spec)


def dies(spec):
    os._exit(3)
