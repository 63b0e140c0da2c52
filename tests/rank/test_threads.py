import pytest

from ddpjobs.rank.runtime.threads import choose_threads


@pytest.mark.parametrize(
    ("cores", "cpus_per_task", "node_cpus", "threads"),
    [
        pytest.param([range(8)] * 2, None, None, 4, id="ranks share a machine"),
        pytest.param([range(2)] * 4, None, None, 1, id="more ranks than cores"),
        pytest.param([range(6), range(6, 8)], None, None, 6, id="ranks are bound"),
        pytest.param([range(64)] * 2, 3, 6, 3, id="cpus_per_task without binding"),
        pytest.param([range(64)] * 2, None, 4, 2, id="a small grant on a large node"),
        pytest.param([range(2)], 8, None, 2, id="never more than its cores"),
    ],
)
def test_threads_fit_the_ranks_cores(cores, cpus_per_task, node_cpus, threads):
    assert choose_threads(list(map(frozenset, cores)), 0, cpus_per_task=cpus_per_task, node_cpus=node_cpus) == threads
