"""Scripts that choose their own address and port, or start their own processes."""

import socket

import psutil

import ddpjobs
from tests.scripts import LIGHT_SCRIPT
from tests.support import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_ranks_on_two_nodes_meet_though_the_script_names_localhost(login):
    script = login.script("os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='12355')\n", LIGHT_SCRIPT)
    login.ddpjobs("submit", script, "-N", 2, "--hang-timeout", "5s", "--wait")
    first, second = login.reports(2)
    assert first["weights"] == second["weights"]


SPAWNING = """
    import signal, time
    import torch, torch.distributed as dist, torch.multiprocessing as mp

    def work(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=sys.argv[1])
        dist.init_process_group("gloo", rank=rank, world_size=2)
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        layer = torch.nn.Linear(1, 1)
        for step in range(6000):
            layer(torch.ones(1))
            dist.all_reduce(stop := torch.tensor(len(told)))
            if stop:
                break
            if step == 25:
                open("went-on", "w").close()
            time.sleep(0.2)
        open(f"saved-{rank}", "w").close()

    if __name__ == "__main__":
        torch.nn.Linear(1, 1)(torch.ones(1))  # Ends the start-up, which has a longer timeout.
        report(pid=os.getpid(), port=int(os.environ["MASTER_PORT"]))
        mp.spawn(work, nprocs=2)
"""


def test_mp_spawn_connects_makes_progress_and_gets_to_save_while_the_jobs_store_stays_on_loopback(here):
    run = ddpjobs.run(here.script(SPAWNING), [free_port()], ranks=1, hang_timeout="2s", wait=False)
    try:
        wait_until(lambda: (here.folder / "went-on").exists() or not run.state.active)
        assert (run.state, run.reason) == ("running", "")
        (rank,) = here.reports(1)
        listening = [one.laddr for one in psutil.Process(rank["pid"]).net_connections() if one.status == "LISTEN"]
        assert [address.ip for address in listening if address.port == rank["port"]] == ["127.0.0.1"]
    finally:
        run.cancel()
    assert len(list(here.folder.glob("saved-*"))) == 2
