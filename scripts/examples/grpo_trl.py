"""TRL's GRPOTrainer on the CPU, fed through a queue by a separate generator, while both are killed at random.

    pip install trl && python scripts/examples/grpo_trl.py --folder grpo --steps 100 --kills 8

A tiny language model learns to answer a digit by repeating the next one. Run it again to resume. It needs fork.
"""

import os

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import argparse
import itertools
import multiprocessing
import random
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import pyarrow as pa
import safetensors.torch
import tokenizers
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

import replaydb

DIGITS, LONGEST = 5, 4
END = DIGITS  # the token that ends an answer
GROUP_SIZE, GROUPS_A_STEP, SAVE_EVERY = 8, 4, 10
MOST_LAG = 3  # steps since a group's policy, beyond which it is stale
EXPLORATION = 0.1  # keeps some groups worth training on once the model is right

FIELDS = {
    "number": "int64",  # of the prompt, in the endless data set
    "prompt": ("int32", (None,)),
    "answer": ("int32", (None,)),
    "logprobs": ("bfloat16", (None,)),
    "version": "int64",
    "reward": "float32",
}


def new_model(steps: int) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=END + 1, bos_token_id=None, eos_token_id=END, **sizes)
    model = transformers.LlamaForCausalLM(config)
    # Only for the proof at the end: the model's own record of its groups, which is saved with its weights.
    model.register_buffer("trained_on", torch.zeros(steps, GROUPS_A_STEP, dtype=torch.int64))
    return model


def new_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = tokenizers.models.WordLevel({word: token for token, word in enumerate([*map(str, range(DIGITS)), "."])})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token=".")


@torch.no_grad()
def generate(db: replaydb.Store, folder: Path, steps: int) -> None:
    queue, model, version = db["rollouts"], new_model(steps), 0
    for number in itertools.count(db.state.get("cursor", 0)):
        if db.state.get("step", 0) > version:
            version, weights = db.state["policy"]
            model.load_state_dict(weights)
        digit, rng = number % DIGITS, torch.Generator().manual_seed(number)
        tokens, logprobs = torch.full((GROUP_SIZE, 1), digit), torch.zeros(GROUP_SIZE, 0)
        for _ in range(LONGEST):
            chances = (1 - EXPLORATION) * model(tokens).logits[:, -1].softmax(-1) + EXPLORATION / (END + 1)
            chosen = torch.multinomial(chances, 1, generator=rng)
            tokens, logprobs = torch.cat([tokens, chosen], 1), torch.cat([logprobs, chances.gather(1, chosen).log()], 1)
        answers = [row[: row.index(END) + 1] if END in row else row for row in tokens[:, 1:].tolist()]
        columns = {
            "answer": answers,
            "logprobs": [row[: len(answer)] for row, answer in zip(logprobs, answers, strict=True)],
            "reward": [answer.count((digit + 1) % DIGITS) / LONGEST for answer in answers],
        }
        shared = {"number": [number] * GROUP_SIZE, "prompt": [[digit]] * GROUP_SIZE, "version": [version] * GROUP_SIZE}
        queue.add_group(columns | shared, state={"cursor": number + 1})  # it waits while the queue is full


class FromQueue(transformers.TrainerCallback):
    """Gives each step its groups, and ends the step in the store."""

    def __init__(self, db: replaydb.Store) -> None:
        self.db = db

    def rollouts(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        self.lease = self.db["rollouts"].take(
            GROUPS_A_STEP,
            where="version >= ?",
            params=[trainer.state.global_step - MOST_LAG],
            having="min(reward) < max(reward)",
            drop=self.db["dropped"],
        )
        names = {"prompt_ids": "prompt", "completion_ids": "answer", "logprobs": "logprobs", "reward": "reward"}
        return {theirs: [value.tolist() for value in self.lease.batch[ours]] for theirs, ours in names.items()}

    def on_step_end(self, args, state, control, model, **_) -> None:
        step = state.global_step
        model.trained_on[step - 1] = torch.from_numpy(self.lease.batch.groups[::GROUP_SIZE])
        progress = {"step": step, "policy": (step, model.state_dict())}
        self.lease.done(into=self.db["trained"], fields={"step": step}, state=progress)
        if control.should_save:
            self.db.checkpoint(f"checkpoint-{step}", keep=3)  # first, so that every saved model has one

    def on_save(self, args, state, control, **_) -> None:
        Path(args.output_dir, f"checkpoint-{state.global_step}", "whole").touch()


def saved_step(folder: Path) -> int:
    return max((int(mark.parent.name.split("-")[1]) for mark in folder.glob("checkpoint-*/whole")), default=0)


def stored_reward(reward: list[float], **_) -> list[float]:
    return reward


def train(db: replaydb.Store, folder: Path, steps: int) -> None:
    config = GRPOConfig(
        output_dir=str(folder), max_steps=steps, save_steps=SAVE_EVERY, save_total_limit=2, ignore_data_skip=True,
        num_generations=GROUP_SIZE, per_device_train_batch_size=GROUPS_A_STEP * GROUP_SIZE, learning_rate=0.01,
        lr_scheduler_type="constant", max_completion_length=LONGEST, use_cpu=True, bf16=False,
        logging_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    feed = FromQueue(db)
    unused = datasets.Dataset.from_dict({"prompt": ["0"] * GROUPS_A_STEP * steps})  # the prompts come with the groups
    trainer = GRPOTrainer(
        new_model(steps), stored_reward, config, unused,
        processing_class=new_tokenizer(), rollout_func=feed.rollouts, callbacks=[feed],
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=(step := saved_step(folder)) > 0 and str(folder / f"checkpoint-{step}"))


def supervise(db: replaydb.Store, folder: Path, steps: int, kills: int) -> list[str]:
    """Run both sides until the last model is saved. Returns those that were killed."""
    workers: dict[Callable, multiprocessing.Process] = {}

    def start(role: Callable) -> None:
        workers[role] = multiprocessing.get_context("fork").Process(target=role, args=(db, folder, steps), daemon=True)
        workers[role].start()

    def stop(*roles: Callable) -> None:
        for worker in filter(None, (workers.pop(role, None) for role in roles)):
            worker.kill()
            worker.join()

    def resume() -> None:
        stop(train, generate)  # a generator that lived on would keep a cursor and a policy that the store has lost
        db.rewind(f"checkpoint-{saved_step(folder)}")
        if saved_step(folder) < steps:
            start(train)
            start(generate)

    def await_step(step: int) -> bool:
        while saved_step(folder) < steps and db.state.get("step", 0) < step:
            if any(worker.exitcode for worker in workers.values()):
                raise SystemExit("A worker failed.")
            time.sleep(0.05)
        return saved_step(folder) < steps

    killed = []
    try:
        resume()
        for turn, step in enumerate(sorted(random.choices(range(1, max(2, steps - 5)), k=kills))):
            if await_step(step):
                time.sleep(random.uniform(0, 0.05))
                killed.append("generator" if turn % 2 else "trainer")
                if killed[-1] == "trainer":
                    resume()
                else:  # its groups and its cursor commit together, so it needs no rewind
                    stop(generate)
                    start(generate)
        await_step(steps + 1)
    finally:
        stop(train, generate)
    return killed


def report(db: replaydb.Store, folder: Path, steps: int) -> None:
    rewards = """SELECT min(step) AS first, max(step) AS last, avg(reward) AS reward FROM trained
        GROUP BY (step - 1) * 4 // ? ORDER BY 1"""
    for row in db.sql(rewards, [steps]).to_pylist():
        print("steps {first} to {last}: mean reward {reward:.2f}".format(**row))
    for row in (
        db.sql("SELECT reason, count(DISTINCT _group) AS n FROM dropped GROUP BY 1").to_pylist()
        if len(db["dropped"])
        else ()
    ):
        print("{n} groups were dropped for failing {reason}".format(**row))

    record = safetensors.torch.load_file(folder / f"checkpoint-{steps}" / "model.safetensors")["trained_on"]
    model = pa.Table.from_pylist(
        [{"step": n, "_group": g} for n, groups in enumerate(record.tolist(), 1) for g in groups]
    )
    not_once = f"""SELECT _group FROM trained FULL JOIN model USING (step, _group) GROUP BY _group
        HAVING count(*) != {GROUP_SIZE} OR count(trained._id) != count(model.step)"""
    stages = " UNION ALL ".join(
        f"SELECT number FROM {name}" for name in ("rollouts", "trained", "dropped") if len(db[name])
    )
    prompts = db.sql(f"{stages} ORDER BY 1")["number"].to_pylist()
    if db.sql(not_once, tables={"model": model}).num_rows:
        raise SystemExit("The archive and the model disagree.")
    if prompts != sorted([*range(db.state["cursor"])] * GROUP_SIZE):
        raise SystemExit("A prompt was skipped, or answered twice.")
    print(f"the model was trained on each of its {record.numel()} groups exactly once, and no prompt was lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("grpo"), help="for the store and the saved models")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--kills", type=int, default=8)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with replaydb.open(options.folder / "rollouts.duckdb") as db:
        if not db.checkpoints():
            db.buffer("rollouts", fields=FIELDS, evict="none", capacity=2 * GROUPS_A_STEP * GROUP_SIZE)
            db.buffer("trained")
            db.buffer("dropped")
            db.state["steps"] = options.steps
            db.checkpoint("checkpoint-0")
        steps = db.state["steps"]  # a run that is resumed keeps its length
        killed = supervise(db, options.folder, steps, options.kills)
        print(f"{killed.count('trainer')} kills of the trainer, and {killed.count('generator')} of the generator")
        report(db, options.folder, steps)


if __name__ == "__main__":
    main()
