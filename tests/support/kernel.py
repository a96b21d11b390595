"""A real IPython kernel, driven the way a notebook front end drives it."""

import ast
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).parents[2]


@dataclass
class Cell:
    """What one cell sent. Each message has the time it arrived, under "at"."""

    messages: list = field(default_factory=list)
    reply: dict = field(default_factory=dict)

    def of_type(self, *types):
        return [message for message in self.messages if message["msg_type"] in types]

    @property
    def frames(self):
        return self.of_type("display_data", "update_display_data")

    @property
    def outputs(self):
        """The bundles that a notebook would be left with."""
        slots = {}
        for index, message in enumerate(self.of_type("display_data", "update_display_data", "execute_result")):
            slots[message["content"].get("transient", {}).get("display_id", index)] = message["content"]["data"]
        return list(slots.values())

    @property
    def html(self):
        return "".join(output.get("text/html", "") for output in self.outputs)

    @property
    def text(self):
        return "\n".join(output.get("text/plain", "") for output in self.outputs)

    def printed(self, name="stdout"):
        return "".join(m["content"]["text"] for m in self.of_type("stream") if m["content"]["name"] == name)

    @property
    def ok(self):
        return self.reply["status"] == "ok"


class Kernel:
    def __init__(self, python=sys.executable, cwd=ROOT, env=None):
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(
            argv=[str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
        )
        self.manager.start_kernel(cwd=str(cwd), env={**os.environ, **(env or {})})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def run(self, code, on_message=None, timeout=600):
        cell = Cell()

        def collect(message):
            cell.messages.append({**message, "at": time.perf_counter()})
            if on_message:
                on_message(cell)

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=timeout, stop_on_error=False)
        cell.reply = reply["content"]
        return cell

    def check(self, code, **options):
        cell = self.run(code, **options)
        assert cell.ok, cell.printed("stderr") + "\n".join(cell.reply.get("traceback", []))
        return cell

    def value(self, expression):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.check(f"print(repr({expression}))").printed())

    def interrupt_when(self, code, ready):
        """Run a cell and interrupt it once `ready(cell)`. Returns it, and the seconds it then took to end."""
        sent = []

        def watch(cell):
            if not sent and ready(cell):
                sent.append(time.perf_counter())
                self.manager.interrupt_kernel()

        cell = self.run(code, on_message=watch)
        assert sent, "the cell ended before it could be interrupted"
        return cell, cell.messages[-1]["at"] - sent[0]

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=60)["content"]["matches"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
