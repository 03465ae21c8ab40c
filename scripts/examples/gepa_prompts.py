"""GEPA evolves a prompt, and no model call is paid for twice. Kill it and run it again, and it ends with the same one.

    python scripts/examples/gepa_prompts.py

GEPA is seeded, so a resumed run starts from the beginning and finds every answer in the store until it has caught up.
The language models are scripted stand-ins: put your own in `Spelling` and `reflect`.
"""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gepa
from gepa.core.adapter import EvaluationBatch

import replaydb

RULES = {"upper": str.upper, "reverse": lambda word: word[::-1], "double": lambda word: 2 * word, "title": str.title}
WORDS = ("ash", "birch", "cedar", "elm")
EXAMPLES = [{"rule": rule, "word": word, "answer": apply(word)} for word in WORDS for rule, apply in RULES.items()]


class Cached:
    """Wraps any adapter whose outputs and traces JSON can hold. A call that raises is not kept, and is made again."""

    def __init__(self, adapter: Any, search: replaydb.Search) -> None:
        self.adapter, self.search = adapter, search

    def __getattr__(self, name: str) -> Any:
        return getattr(self.adapter, name)

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        def pay(action: dict[str, Any]) -> replaydb.Result:
            one = self.adapter.evaluate([action["example"]], candidate, capture_traces=True)
            return replaydb.Result(one.scores[0], {"rollout": [one.outputs[0], one.trajectories[0]]})

        actions = [{"candidate": candidate, "example": example} for example in batch]
        scores = [self.search.evaluate(action, pay) for action in actions]
        outputs, traces = zip(*(found.fields["rollout"] for found in self.search.lookup_many(actions)), strict=True)
        return EvaluationBatch(list(outputs), scores, list(traces) if capture_traces else None)


def cached(model: Callable[[str], str], search: replaydb.Search) -> Callable[[str], str]:
    def ask(prompt: str) -> str:
        search.evaluate(prompt, lambda _: replaydb.Result(0, {"reply": model(prompt)}))
        return search.lookup(prompt).fields["reply"]

    return ask


class Spelling:
    """An adapter for a model that follows only those rules that its prompt names."""

    propose_new_texts = None

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def evaluate(self, batch: list[Any], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        outputs, traces = [], []
        for example in batch:
            print(f"paying for {example['rule']}({example['word']}) under {candidate['prompt']!r}", flush=True)
            time.sleep(self.seconds)
            knows = example["rule"] in candidate["prompt"]
            outputs.append(RULES[example["rule"]](example["word"]) if knows else example["word"])
            traces.append({"feedback": "Right." if knows else f"It missed the rule {example['rule']}."})
        scores = [float(output == example["answer"]) for output, example in zip(outputs, batch, strict=True)]
        return EvaluationBatch(outputs, scores, traces)

    def make_reflective_dataset(self, candidate: dict[str, str], results: Any, components: list[str]) -> Any:
        each = zip(results.outputs, results.trajectories, strict=True)
        return {"prompt": [{"Output": output, "Feedback": trace["feedback"]} for output, trace in each]}


def reflect(request: str) -> str:
    """It adds the first rule that was missed to the prompt."""
    prompt, missed = re.findall(r"```\n(.*?)\n```", request)[0], re.findall(r"missed the rule (\w+)", request)
    print(f"paying for a reflection on {prompt!r} after missing {missed}", flush=True)
    return f"```\n{prompt} Know {missed[0]}.\n```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", type=Path, default=Path("gepa.duckdb"))
    parser.add_argument("--seconds", type=float, default=0.05, help="how long the model takes for an example")
    options = parser.parse_args()

    with replaydb.open(options.path) as db:
        rollouts = db.search("rollouts", version="spelling-1", fields={"rollout": "json"}, history="full")
        result = gepa.optimize(
            {"prompt": "Spell."},
            EXAMPLES,
            adapter=Cached(Spelling(options.seconds), rollouts),
            reflection_lm=cached(reflect, db.search("reflections", history="full")),
            max_metric_calls=150,
            seed=0,
        )
        score = result.val_aggregate_scores[result.best_idx]
        print(f"best after {rollouts.stats().evaluated} rollouts: {score} for {result.best_candidate['prompt']!r}")


if __name__ == "__main__":
    main()
