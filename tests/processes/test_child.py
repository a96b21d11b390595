"""The one protocol between the kernel and a child process."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from nbkit.core import progress
from nbkit.core.errors import InputError
from nbkit.processes import child
from nbkit.processes.child import PROGRAMS, Child, ChildError
from tests.support.kernel import ROOT


def survivors(processes, timeout=40):
    deadline = time.monotonic() + timeout
    while True:
        alive = psutil.wait_procs(processes, timeout=0.2)[1]
        alive = [process for process in alive if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        if not alive or time.monotonic() > deadline:
            return alive


@pytest.fixture
def script(tmp_path):
    """Writes a module whose function `work` has this body."""

    def write(body):
        (path := tmp_path / "working.py").write_text(
            "import os, signal, subprocess, sys, time\n"
            f"def work(parent, *arguments):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        )
        return path

    return write


def test_messages_go_both_ways_whatever_else_is_printed_or_read(script):
    body = """
    os.write(1, b"nbkit:no message\\n\\xff")
    subprocess.run([sys.executable, "-c", "import sys; print(len(sys.stdin.read()))"])
    parent.send((arguments, parent.receive()))
    """
    with Child(script(body), "work", "🦊", b"\n\0") as running:
        running.send({"a": [1.5, None]})
        assert list(running.messages()) == [(("🦊", b"\n\0"), {"a": [1.5, None]})]


def test_a_script_imports_nothing_that_it_does_not_use(script):
    with Child(script("parent.send(sorted(sys.modules))"), "work") as running:
        assert not {"nbkit", "numpy", "psutil"} & set(running.receive())


def test_a_script_can_send_only_plain_data(script, tmp_path):
    body = "parent.send(type('Call', (), {'__reduce__': lambda _: (os.mkdir, arguments)})())"
    with Child(script(body), "work", str(tmp_path / "made")) as running, pytest.raises(ChildError) as caught:
        running.receive()
    assert "mkdir, which is not plain data" in caught.value.cause()
    assert not (tmp_path / "made").exists()


def test_a_modules_progress_is_reported_and_its_error_raised(script, monkeypatch):
    body = """
    from nbkit.core import errors, progress
    parent.send(progress.Progress("Halfway", 1, 2))
    raise errors.InputError("Too long. Shorten it.")
    """
    monkeypatch.syspath_prepend(script(body).parent)
    seen = []
    with progress.listening(seen.append), Child("working", "work") as running, pytest.raises(InputError, match="Short"):
        running.receive()
    assert seen == [progress.Progress("Halfway", 1, 2)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("print('fine'); 1 / 0", "ZeroDivisionError: division by zero"),
        ("print('an error'); signal.raise_signal(signal.SIGKILL)", "SIGKILL: it was killed"),
        ("os._exit(0)", "exit code 0"),
    ],
)
def test_a_child_that_ends_early_says_why_after_its_last_message(script, body, cause):
    with Child(script(f"parent.send('first'); {body}"), "work") as running:
        assert running.receive() == "first"
        with pytest.raises(ChildError) as caught:
            running.receive()
    assert caught.value.cause().startswith(cause)


def test_the_working_folder_is_searched_but_shadows_nothing(script, tmp_path, monkeypatch):
    for name in ("queue", "colorsys", "only_here"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with Child(
        script("parent.send([hasattr(__import__(name), 'MINE') for name in arguments])"),
        "work",
        "queue",
        "colorsys",
        "only_here",
    ) as running:
        assert running.receive() == [False, False, True]


def test_a_child_starts_from_a_deleted_working_folder(script, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with Child(script("import colorsys; parent.send('here')"), "work") as running:
        assert running.receive() == "here"


def test_a_program_ends_normally_so_that_its_files_are_whole(tmp_path, monkeypatch):
    (tmp_path / "writing.py").write_text(
        "import sys\nsys.kept = open(sys.argv[1], 'w')\nsys.kept.write('whole')\nexit(0)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child.run(PROGRAMS, "run_module", "writing", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "whole"


def test_an_interrupt_ends_the_child_and_its_children(script):
    started = []

    def interrupt(line):
        if line:
            started.extend(psutil.Process(int(pid)) for pid in line.split())
            raise KeyboardInterrupt

    body = "print(os.getpid(), subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)"
    with pytest.raises(KeyboardInterrupt):
        child.run(script(body), "work", on_line=interrupt)
    assert (len(started), survivors(started)) == (2, [])


@pytest.mark.parametrize(("then", "forks"), [("pass", False), ("time.sleep(600)", False), ("time.sleep(600)", True)])
def test_a_killed_kernel_leaves_no_child_and_none_of_its_children(script, tmp_path, then, forks):
    body = f"""
    parent.cleanup.append(lambda: os.mkdir(*arguments))
    parent.send(f"{{os.getpid()}} {{subprocess.Popen(['sleep', '600']).pid}}")
    {then}
    """
    code = f"""
import os, pathlib, nbkit.processes.child
child = nbkit.processes.child.Child(pathlib.Path({str(script(body))!r}), "work", {str(tmp_path / "tidied")!r})
pids = child.receive()
if not ({forks} and os.fork() == 0):
    print(pids, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as kernel:
        started = [psutil.Process(int(pid)) for pid in kernel.stdout.readline().split()]
        os.kill(kernel.pid, signal.SIGKILL)
        assert (len(started), survivors(started)) == (2, [])
    assert (tmp_path / "tidied").exists()


def test_a_server_that_crashes_leaves_no_worker():
    code = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid); exit(3)"
    with Child(PROGRAMS, "run_server", sys.executable, "-c", code) as running, pytest.raises(ChildError) as caught:
        running.receive()
    pid = int(caught.value.log[0])
    assert str(caught.value) == "exit code 3"
    assert not survivors([each for each in psutil.process_iter() if each.pid == pid])


def test_a_crash_is_seen_though_a_forked_worker_holds_the_pipe(script):
    body = """
    if not (worker := os.fork()):
        time.sleep(3600)
    parent.send(worker)
    parent.receive()
    os._exit(3)
    """
    with Child(script(body), "work") as running:
        worker = psutil.Process(running.receive())
        running.send("crash")
        with pytest.raises(ChildError, match="exit code 3"):
            running.receive()
    assert survivors([worker]) == []
