"""Commands in real processes, which can send themselves a signal at an exact point."""

import contextlib
import errno
import itertools
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMEOUT = 600


def start(arguments, *, devices=1, signal_at=None, cwd=ROOT, env=None):
    """`signal_at` is a signal's name, a function's, and which of its calls gets the signal. EIO fails the call."""
    entry = ["tests.processes", *signal_at] if signal_at else ["ceg_jax"]
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, (*entry, *arguments))],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=(env or os.environ) | {"JAX_NUM_CPU_DEVICES": str(devices)},
    )


def finish(*processes, status=0):
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(outputs)
    return outputs


def on_two_hosts(arguments, second_signal_at=None, **options):
    return finish(*start_two_hosts(arguments, second_signal_at, **options))


def kill_two_hosts_in_a_save(arguments, save, **options):
    """The second dies as it writes its part of this save. The first then waits for it, and is killed once idle."""
    signal_at = "SIGKILL", "orbax.checkpoint.PyTreeCheckpointHandler.finalize", save
    lead, second = start_two_hosts(arguments, signal_at, **options)
    try:
        finish(second, status=-signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            lead.communicate(timeout=5)
    finally:
        lead.kill()
        lead.communicate()


def start_two_hosts(arguments, second_signal_at, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cluster = [*arguments, "--distributed", f"--coordinator=127.0.0.1:{port}", "--num_processes=2"]
    lead = start([*cluster, "--process_id=0"], **options)
    return lead, start([*cluster, "--process_id=1"], signal_at=second_signal_at, **options)


def _run_with_signal(name, function, call, *arguments):
    from ceg_jax.cli import main
    from ceg_jax.training.checkpoints import Checkpoints

    home, _, attribute = function.rpartition(".")
    owner, calls = pkgutil.resolve_name(home), itertools.count(1)
    original = getattr(owner, attribute)

    def signalling(*args, **kwargs):
        if next(calls) == int(call):
            if name == "EIO":
                raise OSError(errno.EIO, "Input/output error")
            os.kill(os.getpid(), signal.Signals[name])
        return original(*args, **kwargs)

    def save_at_once(self, *args, save=Checkpoints.save, **kwargs):  # so that the signal finds a known checkpoint
        save(self, *args, **kwargs)
        self.wait()

    setattr(owner, attribute, signalling)
    if name == "SIGKILL" and "--distributed" not in arguments:  # the other host would not wait
        Checkpoints.save = save_at_once
    return main(arguments)


if __name__ == "__main__":
    raise SystemExit(_run_with_signal(*sys.argv[1:]))
