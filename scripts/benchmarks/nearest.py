"""Time `nearest` through a store beside a float32 numpy scan, faiss and turbovec, with recall and bytes.

Every method gets one thread and the same queries, one at a time, and the methods take turns. faiss-cpu and turbovec
are left out if they are not installed.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, table

K = 10
BITS = 4
SMALL_ROWS = 11_000  # for the comparison of code sizes
TURN = 20  # queries that one method answers before the next has its turn
BASELINE = "numpy float32 scan"


class Method(NamedTuple):
    name: str
    vector_bytes: int
    search: Callable[[np.ndarray], np.ndarray]  # from one query to the numbers of its K nearest rows


def unit(rows: np.ndarray) -> np.ndarray:
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def load(path: Path | None, rows: int, queries: int) -> tuple[np.ndarray, np.ndarray, str]:
    """The vectors to store, queries that are none of them, and a description."""
    rng = np.random.default_rng(0)
    if path is None:
        made = unit(rng.normal(size=(rows + queries, 48)) @ rng.normal(size=(48, 384)))
        return made[:rows], made[rows:], "random vectors of rank 48"
    given = unit(np.load(path).astype(np.float32))
    real, asked = given[:-queries][:rows], given[-queries:]
    first, second = rng.integers(len(real), size=(2, rows - len(real)))
    vectors = np.vstack([real, unit(real[first] + 0.6 * real[second])])
    blends = f" and {len(first):,} blends of two of them" * bool(len(first))
    return rng.permutation(vectors), asked, f"{len(real):,} from {path.name}{blends}"


def store_method(db: replaydb.Store, name: str, vectors: np.ndarray, bits: int, keep_exact: bool) -> Method:
    buffer = db.buffer(f"buffer{len(list(db))}", embedding="e", bits=bits, keep_exact=keep_exact)
    ids = np.concatenate([buffer.extend({"e": part}) for part in np.array_split(vectors, 10)])
    buffer.flush()
    code_bytes = db.sql(f"SELECT max(octet_length(_code)) FROM {buffer.sql_name}")[0][0].as_py()
    vector_bytes = code_bytes + keep_exact * vectors[0].nbytes
    return Method(name, vector_bytes, lambda query: ids.searchsorted(buffer.nearest(query, K).ids))


def store_methods(folder: Path, stack: ExitStack, vectors: np.ndarray, bits: int) -> Iterator[Method]:
    for place, in_process in (("in process", True), ("through the owner", False)):
        db = stack.enter_context(replaydb.open(folder / f"{place}.duckdb", in_process=in_process, memory_limit="2GiB"))
        for kept, keep_exact in (("codes only", False), ("re-ranked", True)):
            yield store_method(db, f"replaydb, {kept}, {place}", vectors, bits, keep_exact)


def faiss_methods(vectors: np.ndarray, bits: int) -> Iterator[Method]:
    import faiss

    for name, recipe in (("flat", "Flat"), ("RaBitQ", f"RR,RaBitQ{bits}"), ("RaBitQ fast scan", f"RR,RaBitQfs{bits}")):
        index = faiss.index_factory(vectors.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        inner = faiss.downcast_index(getattr(index, "index", index))
        yield Method(f"faiss {name}", inner.code_size, lambda query, index=index: index.search(query[None], K)[1][0])


def turbovec_methods(vectors: np.ndarray, bits: int) -> Iterator[Method]:
    import turbovec

    index = turbovec.TurboQuantIndex(vectors.shape[1], bits)
    index.calibrate(vectors[:1024])
    index.add(vectors)
    yield Method("turbovec", len(index.to_bytes()) // len(vectors), lambda query: index.search(query[None], K)[1][0])


def measure(methods: list[Method], queries: np.ndarray) -> tuple[dict[str, list[float]], dict[str, list[np.ndarray]]]:
    seconds, found = {method.name: [] for method in methods}, {method.name: [] for method in methods}
    for start in range(0, len(queries), TURN):
        for method in methods:
            method.search(queries[start - 1])  # untimed: it builds what is built lazily, and fills the CPU's caches
            for query in queries[start : start + TURN]:
                began = time.perf_counter()
                found[method.name].append(method.search(query))
                seconds[method.name].append(time.perf_counter() - began)
    return seconds, found


def peer_methods(vectors: np.ndarray, bits: int) -> Iterator[Method]:
    for module, build in (("faiss", faiss_methods), ("turbovec", turbovec_methods)):
        if importlib.util.find_spec(module):
            yield from build(vectors, bits)
        else:
            print(f"{module} is not installed, so it is left out.", file=sys.stderr)


def scan_method(vectors: np.ndarray) -> Method:
    return Method(BASELINE, vectors[0].nbytes, lambda query: np.argpartition(vectors @ query, -K)[-K:])


def compare(methods: list[Method], queries: np.ndarray) -> dict[str, float]:
    """Print a table, and return how many times as fast as the baseline each method is."""
    seconds, found = measure(methods, queries)
    speeds = {name: float(np.median(seconds[BASELINE]) / np.median(times)) for name, times in seconds.items()}
    rows = []
    for name, vector_bytes, _ in methods:
        median, slow = np.percentile(seconds[name], [50, 90]) * 1e3
        recall = np.mean([np.isin(*pair).mean() for pair in zip(found[name], found[BASELINE], strict=True)])
        rows.append([name, f"{vector_bytes:,}", f"{median:.2f}", f"{slow:.2f}", f"{speeds[name]:.1f}", f"{recall:.3f}"])
    table(["Method", "Bytes a vector", "Median ms", "90th percentile", "Times as fast as numpy", f"Recall@{K}"], rows)
    return speeds


def compare_sizes(folder: Path, scale: Scale, vectors_file: Path | None) -> None:
    vectors, queries, source = load(vectors_file, max(2000, scale(SMALL_ROWS)), max(TURN, scale(1000)))
    print(f"{len(vectors):,} x {vectors.shape[1]} ({source}), {len(queries)} queries by cosine\n")
    with replaydb.open(folder / "sizes.duckdb", in_process=True) as db:
        methods = [scan_method(vectors)]
        for bits in (2, 3, 4):
            methods.append(store_method(db, f"replaydb, codes only, {bits} bits", vectors, bits, keep_exact=False))
            peers = [peer for peer in peer_methods(vectors, bits) if peer.name in ("faiss RaBitQ", "turbovec")]
            methods += [peer._replace(name=f"{peer.name}, {bits} bits") for peer in peers]
        compare(methods, queries)


def compare_speeds(folder: Path, scale: Scale, vectors_file: Path | None) -> None:
    vectors, queries, source = load(vectors_file, max(2000, scale(100_000)), max(TURN, scale(400)))
    print(f"{len(vectors):,} x {vectors.shape[1]} ({source}), {BITS} bits, {len(queries)} queries by cosine\n")
    with ExitStack() as stack:
        ours = list(store_methods(folder, stack, vectors, BITS))
        speeds = compare([scan_method(vectors), *ours, *peer_methods(vectors, BITS)], queries)
    results = Results()
    for method in ours:
        results.target(f"{BASELINE} / {method.name}", speeds[method.name], at_least=6)
    results.show()


def run(folder: Path, scale: Scale, vectors_file: Path | None = None) -> None:
    compare_sizes(folder, scale, vectors_file)
    compare_speeds(folder, scale, vectors_file)
