"""CMA-ES with a vectorised objective. Kill it and run it again, and it ends with the answer of an unbroken run.

    python scripts/examples/cma_es.py

Each generation's results are committed together with the optimizer that proposed them. A resumed run proposes that
generation again, finds it known, and carries on from there.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from cmaes import CMA

import replaydb

DIMENSIONS, POPULATION = 8, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("cma.duckdb"))
    parser.add_argument("--generations", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=0.02, help="how long a generation takes to evaluate")
    options = parser.parse_args()

    def rosenbrock(population: list[np.ndarray]) -> np.ndarray:
        print(f"paying for {len(population)} in generation {cma.generation}", flush=True)
        time.sleep(options.seconds)
        x = np.array(population)
        return np.sum(100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2, axis=1)

    with replaydb.open(options.path) as db:
        search = db.search("rosenbrock", goal="min")
        cma = CMA(np.zeros(DIMENSIONS), 0.5, population_size=POPULATION)
        saved = db.state.get("cma", cma.__getstate__())
        while saved["_g"] < options.generations:
            cma.__setstate__(dict(saved))  # in an unbroken run too, since saving rounds the covariance to symmetry
            cma.reseed_rng(cma.generation)
            population = [cma.ask() for _ in range(POPULATION)]
            scores = search.evaluate_many(population, rosenbrock, state={"cma": saved})
            cma.tell(list(zip(population, scores, strict=True)))
            saved = cma.__getstate__()

        best = search.top_k(1)
        print(f"best of {search.stats().evaluated}: {best['score'][0]!r} at {best['action'][0]}")


if __name__ == "__main__":
    main()
