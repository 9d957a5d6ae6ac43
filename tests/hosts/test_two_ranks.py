"""Hugging Face's Trainer on two gloo ranks. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys

from tests.helpers import ROOT, bits
from tests.hosts.loops import Model, transformers


def test_it_passes_unchanged_and_one_ranks_fault_stops_both():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared = os.environ | address | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", __name__]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    gloo = {"ddp_backend": "gloo", "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "report_to": []}
    transformers(bare := Model(), None, **gloo)
    guard = transformers(guarded := Model(), {"every_n_steps": 1}, **gloo)
    assert [report.verdict for report in guard.reports] == ["pass"] * 4, guard.reports
    assert list(map(bits, bare.state_dict().values())) == list(map(bits, guarded.state_dict().values()))
    (report,) = transformers(Model(1 + int(os.environ["RANK"])), {"on_failure": "stop"}, **gloo).reports
    assert (report.culprit.module, report.rank) == ("middle", 1), report
