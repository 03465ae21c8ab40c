"""`replaydb demo`: the placement rule, reading graphs, and a search that ends, resumes and cleans up."""

import ast
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import numpy as np
import psutil
import pytest

import replaydb
from replaydb.demo import search as example
from replaydb.demo._graph_file import read_graph
from replaydb.demo._transformer import transformer
from support import eventually, has_ended, owner_pid, run_cli, shared_data

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and process groups")


def diamond(**changes):
    """1 feeds 2 and 3, which feed 4. Devices 0 and 1 are accelerators and 2 is a CPU."""
    nodes = [{"id": n, "supportedOnFpga": 1, "cpuLatency": 10 * n, "fpgaLatency": n, "size": 10} for n in (1, 2, 3, 4)]
    edges = [{"sourceId": a, "destId": b, "cost": a / 8} for a, b in [(1, 2), (1, 3), (2, 4), (3, 4)]]
    return {"maxFPGAs": 2, "maxCPUs": 1, "maxSizePerFPGA": 30, "nodes": nodes, "edges": edges} | changes


def constrained():
    graph = diamond()
    graph["nodes"][0]["supportedOnFpga"] = False
    graph["nodes"][1]["colorClass"] = graph["nodes"][3]["colorClass"] = 0
    return graph


def changed(part, number, **changes):
    graph = diamond()
    graph[part][number] |= changes
    return graph


@pytest.fixture
def saved(tmp_path):
    def save(graph, encoding="utf-8"):
        (path := tmp_path / "graph.json").write_text(graph if isinstance(graph, str) else json.dumps(graph), encoding)
        return path

    return save


@pytest.mark.parametrize(("name", "load"), [("bert24", 20.083953), ("resnet50", 43.918258)])
def test_the_expert_splits_have_their_known_loads(name, load):
    path = shared_data(f"placement/{name}_inference.json")
    expert = json.loads(shared_data(f"placement/{name}_inference_expert.json").read_text())
    device = {node: number for number, held in enumerate(expert["fpgas"]) for node in held["nodes"]}
    placement = [device[node["id"]] for node in json.loads(path.read_text())["nodes"]]
    graph = read_graph(path)
    assert graph.is_feasible(placement)
    assert graph.loads(placement).max() == pytest.approx(load, abs=1e-6)


def test_an_accelerator_pays_once_for_an_output_and_a_cpu_never(saved):
    graph = read_graph(saved(diamond()))
    assert graph.loads([0, 1, 1, 2]).tolist() == [1 + 1 / 8, 5 + 6 / 8, 40]
    assert graph.loads([0, 1, 2, 0]).tolist() == [5 + 6 / 8, 2 + 3 / 8, 30]
    assert graph.loads([2, 2, 2, 2]).tolist() == [0, 0, 100]


def test_memory_support_and_colour_decide_what_is_feasible(saved):
    free, bound = read_graph(saved(diamond())), read_graph(saved(constrained()))
    assert [free.is_feasible(p) for p in ([0, 0, 0, 1], [0, 0, 0, 0], [2, 2, 2, 2])] == [True, False, True]
    assert [bound.is_feasible(p) for p in ([2, 0, 1, 0], [1, 0, 1, 0], [2, 0, 1, 1])] == [True, False, False]


def test_proposals_keep_the_constraints(saved):
    graph, rng = read_graph(saved(constrained())), np.random.default_rng(0)
    assert all(graph.is_feasible(graph.moved(graph.random_split(rng), 3, rng)) for _ in range(200))
    assert all((built_in := transformer()).is_feasible(built_in.random_split(rng)) for _ in range(20))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("", "not JSON at line 1"),
        ("[" * 100_000, "nests too deeply"),
        ("[]", "Expected `object`"),
        ('{"maxCPUs": 1, "maxCPUs": 2}', "maxCPUs twice"),
        (diamond(nodes=[]), r"\$.nodes"),
        (diamond(maxFPGAs=10**9), r"\$.maxFPGAs"),
        (diamond(maxFPGAs=0, maxCPUs=0), "no device"),
        (constrained() | {"maxCPUs": 0}, "node 1 is not supported"),
        (changed("nodes", 2, size="1,5"), r"\$.nodes\[2\].size"),
        (changed("nodes", 2, cpuLatency=float("nan")), r"\$.nodes\[2\].cpuLatency"),
        (changed("nodes", 2, id=1), "two nodes have the id 1"),
        (changed("edges", 1, destId=9), r"edges\[1\] names the node 9"),
        (changed("edges", 1, cost=7), "cost both"),
        (changed("edges", 3, destId=1), "cycle"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_graph_is_refused_with_its_cause(saved, graph, cause):
    with pytest.raises(replaydb.InvalidInput, match=f"graph.json.*{cause}"):
        read_graph(saved(graph))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_graph_saved_another_way_is_the_same_graph(saved, encoding):
    expected = read_graph(saved(constrained())).fingerprint()
    text = json.dumps(constrained() | {"note": "café"}, ensure_ascii=False, indent=2)
    text = text.replace("colorClass", "color_class").replace('"size": 10', '"Size": "10.0"')
    assert read_graph(saved(text, encoding)).fingerprint() == expected != read_graph(saved(diamond())).fingerprint()


def test_the_example_uses_only_public_names():
    tree = list(ast.walk(ast.parse(Path(example.__file__).read_text())))
    modules = {node.module for node in tree if isinstance(node, ast.ImportFrom) and "replaydb" in node.module}
    assert modules == {"replaydb.demo._placement"}
    assert not [node.attr for node in tree if isinstance(node, ast.Attribute) and node.attr.startswith("_")]


def test_a_resumed_run_makes_new_proposals(tmp_path):
    with replaydb.open(tmp_path / "run.duckdb", in_process=True) as db:
        search = db.search("placement", goal="min")
        for total in (20, 40):
            known = list(example.explore(search, transformer(), [0], total))
            assert known.count(False) == 20 and known.count(True) < 10  # the same seed again would give 20


def test_a_small_space_is_finished_and_only_its_own_graph_resumes_it(tmp_path, saved):
    command = ("demo", tmp_path / "run.duckdb", "--graph", saved(diamond()), "--workers", 3, "--budget", "2kB")
    with replaydb.open(command[1]) as db:
        assert run_cli(*command, "--evaluations", 50).returncode == 0
        assert db["placement"].stats().evaluated == 50
        done = run_cli(*command, "--evaluations", 500, "--workers", 1)
        assert "all 81 placements" in done.stdout
        assert "the largest load is 5.750" in done.stdout  # of [0, 1, 1, 0]
        assert db.sql("SELECT count(*) AS n FROM meta.ledger WHERE isinf(score)")["n"].to_pylist() == [2]
        saved(changed("nodes", 0, fpgaLatency=2))
        refused = run_cli(*command, "--budget", "1kB")
        assert (refused.returncode, db["placement"].stats().budget) == (1, 2000)
        assert "different graph" in refused.stderr and "Traceback" not in refused.stderr


def test_a_graph_that_fits_nowhere_is_reported(tmp_path, saved):
    done = run_cli("demo", tmp_path / "run.duckdb", "--graph", saved(diamond(maxCPUs=0, maxSizePerFPGA=15)))
    assert done.returncode == 1
    assert "fits the accelerators' memory" in done.stderr and "Best" not in done.stdout


@contextmanager
def midway(path, *options):
    """A demo in a process group of its own that has made progress, and its workers."""
    with replaydb.open(path) as db:
        before = sum(stats.evaluated for stats in db.stats())
        command = [sys.executable, "-m", "replaydb", "demo", str(path), *map(str, options)]
        demo = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
        try:
            eventually(lambda: sum(stats.evaluated for stats in db.stats()) > before + 60, 120)
            workers = [child.pid for child in psutil.Process(demo.pid).children()]
            assert len(workers) >= 2
            yield demo
            demo.wait(60)
            eventually(lambda: all(map(has_ended, workers)))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(demo.pid, signal.SIGKILL)


@posix_only
def test_killed_and_interrupted_it_resumes_without_repeats_and_beats_the_expert(tmp_path):
    path, graph = tmp_path / "run.duckdb", shared_data("placement/bert24_inference.json")
    endless = ("--graph", graph, "--evaluations", 10**6)
    with midway(path, *endless) as demo:
        os.killpg(demo.pid, signal.SIGKILL)
    with midway(path, *endless) as demo:
        demo.kill()  # the parent alone
    with midway(path, *endless) as demo:
        os.killpg(demo.pid, signal.SIGINT)
    message = demo.stderr.read()
    assert demo.returncode == 130 and "resumes" in message and "Traceback" not in message

    with replaydb.open(path) as db:
        total = db["placement"].stats().evaluated + 600
        assert run_cli("demo", path, "--graph", graph, "--evaluations", total).returncode == 0
        assert db.check() == []
    eventually(lambda: owner_pid(path) is None)
    with duckdb.connect(path, read_only=True) as stock:
        counts = "SELECT count(*), count(DISTINCT digest) FROM meta.attempts WHERE status = 'done'"
        assert stock.sql(counts).fetchall() == [(total, total)]
        assert stock.sql("SELECT min(score) FROM placement").fetchall()[0][0] < 20.083953
