"""nbval ignores display updates, so it would compare a streamed answer's first frame. This gives it the last.

It also leaves out what the stored notebooks do.
"""

from collections import deque

from nbval.kernel import RunningKernel

from docs.tutorials import is_stored

_receive = RunningKernel.get_message
_ready = deque()


def _with_updates_applied(kernel, stream, timeout=None):
    if stream != "iopub":
        return _receive(kernel, stream, timeout)
    displays = {}
    while not _ready or (displays and _ready[-1]["content"].get("execution_state") != "idle"):
        message = _receive(kernel, stream, timeout)
        display_id = message["content"].get("transient", {}).get("display_id")
        if message["msg_type"] == "update_display_data":
            displays[display_id]["content"] = message["content"]
            continue
        if display_id:
            displays[display_id] = message
        _ready.append(message)
    message = _ready.popleft()
    if message["msg_type"] == "display_data" and not is_stored(message["content"]):
        return _with_updates_applied(kernel, stream, timeout)
    return message


RunningKernel.get_message = _with_updates_applied


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):  # a chart's data is all timings
        collector.skip_compare += ("application/vnd.plotly.v1+json",)
