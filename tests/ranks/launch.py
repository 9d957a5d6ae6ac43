"""Run a module's scenarios on several gloo ranks, all in one set of processes.

``python -m tests.ranks.MODULE [WORD...]`` runs those whose names have one of the words, and prints how each went.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK, WORLD_SIZE = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE"))


@contextmanager
def patience(seconds):
    """The guard goes by the shortest time-out of the run's groups."""
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    try:
        yield
    finally:
        dist.barrier()
        dist.destroy_process_group(group)


class Scenarios(dict):
    """Each is a function that asserts. What it returns must be the same on all ranks."""

    def __init__(self, module, ranks):
        self._module, self._ranks, self._results = module, ranks, None

    def __call__(self, function):
        self[function.__name__] = function
        return function

    def require(self, name):
        self._results = self._results or self._launch([])
        results = [rank.get(name, {"error": "the process did not get this far"}) for rank in self._results]
        for result in results:
            assert "error" not in result, result["error"]
        assert all(result["value"] == results[0]["value"] for result in results), results
        return results[0]["value"]

    def serve(self):
        """The module's part, when it is run."""
        if not WORLD_SIZE:
            self._show(sys.argv[1:])
        elif self._ranks == WORLD_SIZE:
            self._run(self._chosen(sys.argv[1:]))

    def _chosen(self, words):
        return [name for name in self if not words or any(word in name for word in words)]

    def _show(self, words):
        self._results = self._chosen(words) and self._launch(words)
        for name in self._chosen(words):
            try:
                self.require(name)
                print(f"{name}: {self._results[0][name]['seconds']:.1f} s")
            except AssertionError as error:
                print(f"{name}: FAILED\n{error}")

    def _launch(self, words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(self._ranks),
            "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
        }
        with tempfile.TemporaryDirectory() as folder:
            command, numbers = [sys.executable, "-m", self._module, *words], list(map(str, range(self._ranks)))
            ranks = [subprocess.Popen(command, cwd=folder, env=shared | {"RANK": n, "LOCAL_RANK": n}) for n in numbers]
            try:
                for rank in ranks:
                    rank.wait(timeout=500)
            finally:
                for rank in ranks:
                    rank.kill()
            files = [Path(folder, f"rank-{number}.json") for number in numbers]
            return [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def _run(self, names):
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        torch.set_num_threads(1)
        dist.init_process_group("gloo", timeout=timedelta(seconds=90))
        results = {}
        for name in names:
            began = time.monotonic()
            try:
                results[name] = {"value": self[name](), "seconds": time.monotonic() - began}
            except Exception:
                results[name] = {"error": traceback.format_exc(-2)}
            Path(f"rank-{RANK}.json").write_text(json.dumps(results))
        dist.barrier()
