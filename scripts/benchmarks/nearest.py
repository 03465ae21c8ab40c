"""Time `nearest` through a store beside a float32 numpy scan, faiss and turbovec, with recall.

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
from benchmarks.timing import Scale

K = 10
BITS = 4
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
    return rng.permutation(vectors), asked, f"{len(real):,} from {path.name} and {len(first):,} blends of two of them"


def store_methods(folder: Path, stack: ExitStack, vectors: np.ndarray, bits: int) -> Iterator[Method]:
    for place, in_process in (("in process", True), ("through the owner", False)):
        db = stack.enter_context(replaydb.open(folder / f"{place}.duckdb", in_process=in_process, memory_limit="2GiB"))
        for kept, keep_exact in (("codes only", False), ("re-ranked", True)):
            buffer = db.buffer(kept, embedding="e", bits=bits, keep_exact=keep_exact)
            ids = np.concatenate([buffer.extend({"e": part}) for part in np.array_split(vectors, 10)])
            buffer.flush()
            yield Method(
                f"replaydb, {kept}, {place}",
                db.sql(f'SELECT max(octet_length(_code)) FROM "{kept}"')[0][0].as_py() + keep_exact * vectors[0].nbytes,
                lambda query, buffer=buffer, ids=ids: ids.searchsorted(buffer.nearest(query, K).ids),
            )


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


def run(folder: Path, scale: Scale, vectors_file: Path | None = None) -> None:
    vectors, queries, source = load(vectors_file, max(2000, scale(100_000)), max(TURN, scale(400)))
    with ExitStack() as stack:
        methods = [Method(BASELINE, vectors[0].nbytes, lambda query: np.argpartition(vectors @ query, -K)[-K:])]
        methods += store_methods(folder, stack, vectors, BITS)
        for module, build in (("faiss", faiss_methods), ("turbovec", turbovec_methods)):
            if importlib.util.find_spec(module):
                methods += build(vectors, BITS)
            else:
                print(f"{module} is not installed, so it is left out.", file=sys.stderr)
        seconds, found = measure(methods, queries)

    print(f"{len(vectors):,} x {vectors.shape[1]} ({source}), {BITS} bits, {len(queries)} queries by cosine\n")
    print(f"| Method | Bytes a vector | Median ms | 90th percentile | Times as fast as numpy | Recall@{K} |")
    print("|---|---|---|---|---|---|")
    for name, vector_bytes, _ in methods:
        median, slow = np.percentile(seconds[name], [50, 90]) * 1e3
        speed = np.median(seconds[BASELINE]) * 1e3 / median
        recall = np.mean([np.isin(*pair).mean() for pair in zip(found[name], found[BASELINE], strict=True)])
        print(f"| {name} | {vector_bytes:,} | {median:.2f} | {slow:.2f} | {speed:.1f} | {recall:.3f} |")
