"""Processes that form a torch.distributed group on this machine, and run a test's function together."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed as dist
from interpreter import run_python

import kernfold as kf

LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)


def _serve(connection, rank, count, backend, store, seconds):
    if LOOPBACK:
        os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK, NCCL_IB_DISABLE="1")
    # NCCL takes two ranks on one GPU only if they seem to be on two machines.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    torch.set_num_threads(1)
    kf.set_num_threads(1)
    connection.send("started")
    connection.recv()
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, store, timeout, count, rank)
    while task := connection.recv():
        try:
            connection.send((True, task[0](*task[1:])))
        except BaseException:
            connection.send((False, f"On rank {rank}:\n{traceback.format_exc()}"))


class Group(AbstractContextManager):
    """It starts on first use, and again after a failure, which may leave messages under way."""

    def __init__(self, count, backend="gloo", seconds=60):
        self.count, self._backend, self._seconds, self._members = count, backend, seconds, []

    def _start(self):
        self._folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn")
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, self.count, self._backend, store, self._seconds)
            )
            process.start()
            theirs.close()
            self._members.append((process, ours))
        # Imports take long on a busy machine, and must not count towards the time-out.
        assert all(connection.recv() == "started" for _, connection in self._members)
        self._send("join")

    def _send(self, message):
        for _, connection in self._members:
            connection.send(message)

    def run(self, function, *args):
        """What `function(*args)` returns on each rank, or None for one that has died."""
        if not self._members:
            self._start()
        self._send((function, *args))
        outcomes = []
        for _, connection in self._members:
            try:
                outcomes.append(connection.recv() if connection.poll(2 * self._seconds + 60) else (False, "It hangs."))
            except EOFError:
                outcomes.append((False, None))
        if not all(is_fine for is_fine, _ in outcomes):
            self.__exit__()
        failures = [text for is_fine, text in outcomes if not is_fine and text]
        assert not failures, "\n".join(failures)
        return [found for _, found in outcomes]

    def __exit__(self, *exception):
        while self._members:
            process, _ = self._members.pop()
            process.kill()
            process.join()
            self._folder.cleanup()


def torchrun(script, folder):
    """What the text `script` prints on two ranks, or on one with a GPU. It must free its group."""
    # A group that lives on aborts the process at its exit, but only now and then.
    before, end, after = script.partition("dist.destroy_process_group()")
    assert end
    checked = f"import weakref; ended = weakref.ref(dist.group.WORLD); {end}; assert ended() is None"
    (path := folder / "script.py").write_text(before + checked + after, "utf-8")
    count = 1 if torch.cuda.is_available() else 2
    arguments = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", str(path)]
    code = f"import sys; from torch.distributed.run import main; sys.argv = {arguments!r}; main()"
    return run_python(code, **{"GLOO_SOCKET_IFNAME": LOOPBACK} if LOOPBACK else {}).stdout


def own(tensor, lengths, axis=0):
    """This rank's shard."""
    return tensor.split([*lengths], axis)[dist.get_rank()]


def summed(tensor):
    """Over the ranks."""
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total
