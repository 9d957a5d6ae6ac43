"""A host that is short of memory, as the files of Linux describe it."""

import pytest
import torch

from gradguard import GradGuard
from gradguard.replay import headroom
from tests.helpers import Apply, Net, assert_passes, batches, fit, harmless

MB = 1 << 20


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "ROOT", tmp_path)

    def describe(megabytes, groups="0::/", files=None):
        meminfo = f"MemTotal: 99999999 kB\nMemAvailable: {int(megabytes * 1024)} kB\nHugePages_Total: 0\n"
        for name, text in {"proc/meminfo": meminfo, "proc/self/cgroup": groups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))

    return describe


def test_the_tightest_control_group_counts_and_its_page_cache_is_free(host):
    job = "sys/fs/cgroup/job"
    files = {f"{job}/task/memory.max": "max", f"{job}/memory.max": 900 * MB, f"{job}/memory.current": 800 * MB}
    host(5000, "0::/job/task", {**files, f"{job}/memory.stat": f"anon 1\ninactive_file {50 * MB}"})
    assert headroom.available_bytes() == 150 * MB


def test_a_container_on_version_1_sees_its_limit_at_the_root(host):
    figures = {"limit_in_bytes": 900 * MB, "usage_in_bytes": 800 * MB, "stat": f"total_active_file {MB}"}
    host(5000, "5:cpu:/a\n4:memory:/docker/a", {f"sys/fs/cgroup/memory/memory.{k}": v for k, v in figures.items()})
    assert headroom.available_bytes() == 101 * MB


def test_without_those_files_there_is_no_limit(host):
    assert headroom.available_bytes() == float("inf")


def hungry():
    """Its widest activation takes 1 MB an example."""
    return Net(Apply(lambda x: (x[:, :, None] * torch.ones(8192)).mean(2)))


def test_a_check_that_would_not_fit_takes_part_of_the_batch_and_says_so(host):
    host(170)
    run = harmless(hungry, data=lambda: batches(1, 64))
    assert_passes(run)
    assert "of its 64 examples" in run.reports[0].notes[0]


def test_a_sample_that_memory_cuts_short_says_so(host):
    host(0.003)
    fit(Net(), guard := GradGuard(every_n_steps=1), data=batches(2))
    assert [report.notes for report in guard.reports] == [
        (f"Memory is short, so {count} of 4 tensors were sampled, in rotation.",) for count in (2, 2)
    ]
    assert len({name for report in guard.reports for name in report.checked}) == 4


def test_a_sparse_tensor_counts_as_what_it_stores(host):
    host(1000)

    def through_sparse(x):
        indices = torch.zeros(2, 1, dtype=torch.long)
        return x * torch.sparse_coo_tensor(indices, torch.ones(1), (100_000, 100_000)).coalesce().values()

    assert_passes(harmless(lambda: Net(Apply(through_sparse))))
