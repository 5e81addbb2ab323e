import json
import subprocess
import sys
import time

import pytest
from agents import Rollout
from support import ROOT, cli

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path_factory):
    """Two worker processes that know nothing of the eval's folder."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=0, processes=False, **options) as local:
        address = local.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
        command += ["--nthreads", "1", "--host", "127.0.0.1", "--no-dashboard"]
        folder = tmp_path_factory.mktemp("elsewhere")
        workers = [
            subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) for _ in range(2)
        ]
        try:
            deadline = time.monotonic() + 120
            while len(local.scheduler.workers) < 2:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def graded(cases):
    return [(c["key"], c["verdict"], c["error"], c["scores"], c["tool_calls"]) for c in cases]


def test_a_cluster_that_loses_a_worker_gives_the_results_of_a_local_run(bench, cluster):
    address, workers = cluster
    (bench.folder / "my_agent.py").write_text("def answer(id): return 'yes' * (id % 3 > 0)")
    bench.write(f"""
        import my_agent
        def agent(sample, cx):
            cx.recorder.call("lookup")
            if sample.id == "50":
                os._exit(1)
            workers = {[worker.pid for worker in workers]}
            if sample.id == "100" and os.getppid() in workers and not os.path.exists("killed"):
                open("killed", "w")
                os.kill(os.getppid(), 9)
                time.sleep(600)
            return my_agent.answer(int(sample.id))
        e = Eval("e", agent, samples(*range(200)), [s.contains("yes"), s.tool_called("lookup")])
    """)
    local = json.loads(cli("eval", bench.file, "--json", status=1).stdout)["cases"]
    _, cases = bench.run("--cluster", address, status=1)
    assert graded(cases.values()) == graded(local) and len(local) == 200
    assert sorted(worker.poll() is None for worker in workers) == [False, True]

    for path, status in (bench.out, 1), (ROOT / "examples/session.jsonl", 0):
        here, there = (
            json.loads(cli("score", path, "-c", "non_empty", "--json", *more, status=status).stdout)
            for more in ([], ["--cluster", address])
        )
        assert here == there


def test_a_cluster_sees_subagents_that_are_kept_in_other_folders(cluster, tmp_path):
    parent = Rollout()
    parent.prompt("Go")
    child = parent.spawn(ms=86_400_000)
    child.prompt("Help")
    grandchild = child.spawn()
    grandchild.turn("Help more", "Helped")
    path = parent.save(tmp_path)
    for subagent in child, grandchild:
        subagent.save(tmp_path, "2026/05/02")
    check = "-c", "tokens_within(299)", "--json"
    here, there = (
        json.loads(cli("score", path, *check, *more, status=1).stdout)
        for more in ([], ["--cluster", cluster[0]])
    )
    assert here == there and here["cases"][0]["problems"] == 0
