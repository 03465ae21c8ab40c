"""MAP-Elites on a planar arm, ending with the winner's whole lineage. Kill it and run it again, and it carries on.

    python scripts/examples/map_elites.py

An action is the angles of the arm's joints. Its cell is the square that the arm's tip reaches, and its score is how
evenly the joints share the bending. The budget holds little more than one elite for each cell, so nearly all of the
winner's ancestors have been evicted by the end.
"""

import argparse
from pathlib import Path

import numpy as np

import replaydb

JOINTS, GRID, GENERATION = 8, 8, 20


def reach(angles: list[float]) -> replaydb.Result:
    directions = np.cumsum(angles)
    tip = np.array([np.cos(directions).mean(), np.sin(directions).mean()])
    cell = np.minimum((tip + 1) / 2 * GRID, GRID - 1).astype(np.int8)
    return replaydb.Result(-np.std(angles), {"cell": cell})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("arm.duckdb"))
    parser.add_argument("--budget", default="10kB")
    parser.add_argument("--evaluations", type=int, default=5000, help="the total that the file should hold")
    options = parser.parse_args()

    with replaydb.open(options.path) as db:
        search = db.search("arm", niche="cell", keep_best=1, budget=options.budget)
        done = search.stats().evaluated
        print(f"starting with {done} evaluations", flush=True)
        rng = np.random.default_rng(done)
        if not done:
            search.evaluate(rng.uniform(-2, 2, JOINTS).round(3), reach)
        while (done := search.stats().evaluated) < options.evaluations:
            elites = search.elites()
            for parent in rng.choice(elites["action"], min(GENERATION, options.evaluations - done)):
                search.evaluate((parent + rng.normal(0, 0.2, JOINTS)).round(3), reach, parents=[parent])
            if done // 500 != (done + GENERATION) // 500:
                print(f"evaluation {done + GENERATION}: {len(elites)} cells, best {elites['score'][0]:.3f}", flush=True)

        elites = search.elites()
        lineage = search.lineage(elites["action"][0])
        print(f"{len(elites)} cells are filled. The winner, and its ancestors back to the first arm:")
        for row in lineage.rows():
            held = "held" if row["action"] in search else "evicted"
            print(f"  {row['score']:.3f} in cell {row['cell'].tolist()}, {held}: {row['action']}")


if __name__ == "__main__":
    main()
