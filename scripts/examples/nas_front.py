"""Find the networks that trade accuracy against FLOPs best. Kill it at any moment, run it again, and it carries on.

    python scripts/examples/nas_front.py nas-bench-macro_cifar10.json

The table is NAS-Bench-Macro (github.com/xiusu/NAS-Bench-Macro). It gives the mean accuracy and the FLOPs of 6,561
networks, each written as a digit for each layer, so looking one up stands in for training it.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import replaydb

PATIENCE = 200  # mutations in a row that were all known, after which the untried networks are queued


def mutated(network: str, rng: np.random.Generator) -> str:
    layers = list(network)
    for layer in rng.integers(len(layers), size=2):
        layers[layer] = str(rng.integers(3))
    return "".join(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--path", type=Path, default=Path("nas.duckdb"))
    parser.add_argument("--budget", default="10kB")
    options = parser.parse_args()
    table = json.loads(options.table.read_text())

    with replaydb.open(options.path) as db:
        search = db.search("nas", goal={"accuracy": "max", "flops": "min"}, budget=options.budget)
        evaluated = search.stats().evaluated
        print(f"starting with {evaluated} of {len(table)} networks", flush=True)

        def train(network: str) -> dict[str, float]:
            nonlocal evaluated
            if (evaluated := evaluated + 1) % max(1, len(table) // 10) == 0:
                print(f"network {evaluated}, with {len(search.pareto())} on the front", flush=True)
            return {"accuracy": table[network]["mean_acc"], "flops": table[network]["flops"]}

        rng, known_in_a_row = np.random.default_rng(evaluated), 0
        search.evaluate(min(table), train)
        while known_in_a_row < PATIENCE and not search.stats().queued:
            for parent in search.pareto()["action"]:
                before = evaluated
                search.evaluate(mutated(parent, rng), train, parents=[parent])
                known_in_a_row = known_in_a_row + 1 if evaluated == before else 0
        search.enqueue(list(table))
        search.work(train)

        front, stats = search.pareto(), search.stats()
        for row in front.rows():
            print(f"{row['action']}  {row['accuracy']:.2f}%  {row['flops'] / 1e6:.1f} MFLOPs")
        held = sum(network in search for network in front["action"])
        print(f"tried {stats.evaluated} networks; the pool holds {stats.rows}, with {held} of the front's {len(front)}")


if __name__ == "__main__":
    main()
