"""Trains a small Llama on the split task, through casi's TRL adapter and a real server.

It teaches the model the format from scratch, finds GRPO's best learning rate on a seed of its own,
and then compares the rules. Without a GPU, everything is smaller.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

import casi
from benchmarks.training import report
from benchmarks.training.collection import Collection, read_collection
from benchmarks.training.experiment import FIRST_TUNING_SEED, Log
from benchmarks.training.policy import SEARCHES, WORDS, best_documents
from benchmarks.training.prompts import MENU, Split
from benchmarks.training.rules import COMPARED, Rule
from benchmarks.training.tasks import TASKS
from benchmarks.training.training import GROUPS, HELD_OUT_PROMPTS, HELD_OUT_ROLLOUTS, ROLLOUTS
from casi.tokens import tagged
from casi.trainers import Shaper
from casi.trainers.trl import GRPOTrainer, value_reward

TASK = "split-rrf"
MARKS = "<pad>", "<end>", "<go>", "<q>", "</q>"
COMPLETION_LENGTH = SEARCHES * (WORDS + 2) + 1


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    lessons: int
    """Steps of supervised training on the format."""
    lesson_size: int
    steps: int
    evaluations: int
    """Evenly spaced, after the one before training."""
    seeds: int
    rates: tuple[float, ...]
    rules: tuple[str, ...]


SIZES = {
    "full": Size(3, 256, 3000, 256, 300, 15, 5, (3e-5, 1e-4, 3e-4), ("grpo", "default", "loo")),
    "reduced": Size(2, 128, 1000, 32, 60, 6, 2, (1e-4, 3e-4, 1e-3), ("grpo", "loo")),
    "trial": Size(1, 128, 100, 8, 2, 1, 2, (1e-3,), ("grpo", "loo")),  # only shows that it runs
}


def text(words: np.ndarray) -> str:
    return " ".join(f"w{word}" for word in words)


def make_tokenizer(collection: Collection) -> transformers.PreTrainedTokenizerFast:
    """A word's token is its number in the collection."""
    names = [*text(np.arange(len(collection.weights))).split(), *MARKS]
    model = tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<pad>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", padding_side="left"
    )


def demonstrations(
    menus: np.ndarray, collection: Collection, rng: np.random.Generator
) -> list[str]:
    """Prompts with completions. A search is a random word of the menu, and two that resemble it."""
    vectors = collection.vectors[menus]
    first = rng.integers(MENU, size=(len(menus), SEARCHES, 1))
    liking = 3 * np.take_along_axis(vectors @ vectors.transpose(0, 2, 1), first, axis=1)
    np.put_along_axis(liking, first, np.inf, axis=2)
    places = np.argsort(-liking - rng.gumbel(size=liking.shape))[..., :WORDS]
    return [
        " ".join([text(menu), "<go>", *(f"<q> {text(each)} </q>" for each in menu[row]), "<end>"])
        for menu, row in zip(menus, places, strict=True)
    ]


def teach_format(collection: Collection, size: Size, folder: Path) -> None:
    torch.manual_seed(0)
    rng, source, tokenizer = np.random.default_rng(0), Split(collection), make_tokenizer(collection)
    configuration = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=size.width,
        intermediate_size=2 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(configuration)
    vectors = torch.tensor(collection.vectors)
    model.get_input_embeddings().weight.data[: len(vectors), : vectors.shape[1]] = 0.4 * vectors
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=size.lessons)
    for _ in range(size.lessons):
        texts = demonstrations(source.training(size.lesson_size, 0, rng).menus, collection, rng)
        ids = tokenizer(texts, return_tensors="pt").input_ids.to(model.device)
        logits = model(ids[:, :-1], logits_to_keep=COMPLETION_LENGTH).logits
        targets = ids[:, -COMPLETION_LENGTH:]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    model.save_pretrained(folder)


def dataset(source: Split, count: int, rng: np.random.Generator) -> datasets.Dataset:
    prompts = source.training(count, 0, rng)
    return datasets.Dataset.from_dict(
        {
            "prompt": [f"{text(menu)} <go>" for menu in prompts.menus],
            "relevant": [np.flatnonzero(grades).tolist() for grades in prompts.grades],
        }
    )


def train(
    client: casi.Client,
    collection: Collection,
    folder: Path,
    rule: Rule,
    rate: float,
    size: Size,
    seed: int,
) -> list[float]:
    """The held-out reward before training, and at each evaluation."""

    def retrieve(search: str) -> casi.Action:
        words = {int(word[1:]) for word in search.split()[:WORDS] if word not in MARKS}
        scores = collection.weights[list(words)].sum(axis=0)
        return casi.Action(keys=best_documents(scores) if words else [])

    def find(completion: str) -> list:
        return list(tagged("q")(completion))[:SEARCHES]  # writing more is no way to gain

    source, gpu = Split(collection), torch.cuda.is_available()
    for_training, for_evaluation = np.random.default_rng(seed).spawn(2)
    configuration = trl.GRPOConfig(
        str(folder / "trainer"),
        max_steps=size.steps,
        learning_rate=rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=GROUPS * ROLLOUTS,
        num_generations=ROLLOUTS,
        max_completion_length=COMPLETION_LENGTH,
        eval_strategy="steps",
        eval_steps=size.steps // size.evaluations,
        eval_on_start=True,
        per_device_eval_batch_size=HELD_OUT_PROMPTS * HELD_OUT_ROLLOUTS,
        num_generations_eval=HELD_OUT_ROLLOUTS,
        seed=seed,
        bf16=gpu,
        use_cpu=not gpu,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        str(folder),
        args=configuration,
        train_dataset=dataset(source, size.steps * GROUPS, for_training),
        eval_dataset=dataset(source, HELD_OUT_PROMPTS, for_evaluation),
        processing_class=make_tokenizer(collection),
        reward_funcs=value_reward,
        shaper=Shaper(client, find, options=rule.options.over(TASKS[TASK].game)),
        retriever=casi.Retriever(retrieve, concurrency=1),
        labels=lambda row: dict.fromkeys(row["relevant"], 1),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [row["eval_reward"] for row in trainer.state.log_history if "eval_reward" in row]


def compare(client: casi.Client, collection: Collection, size: Size, out: Path) -> None:
    model = out / f"llama-{size.layers}x{size.width}-{size.lessons}x{size.lesson_size}"
    if not (model / "model.safetensors").exists():
        teach_format(collection, size, model)
    log = Log(out / "language-model.jsonl")

    def curves(name: str, rate: float, seeds: range) -> np.ndarray:
        rule = COMPARED[name]
        run = {"model": model.name, "rule": rule.label, "rate": rate, "steps": size.steps}

        def one(seeds: list[int]) -> list[list[float]]:
            return [train(client, collection, model, rule, rate, size, *seeds)]

        return np.vstack([log.curves(run, [seed], one) for seed in seeds])

    tuning = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1)
    finals = {rate: report.final(curves("grpo", rate, tuning)).mean() for rate in size.rates}
    rate = max(finals, key=finals.get)
    print(f"GRPO's final reward by rate: {json.dumps({r: round(f, 3) for r, f in finals.items()})}")
    results = {TASK: {name: curves(name, rate, range(size.seeds)) for name in size.rules}}
    print(report.comparison(results, np.linspace(0, size.steps, size.evaluations + 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder")
    parser.add_argument("--out", type=Path, default=Path("build/training"), help="%(default)s")
    default = "full" if torch.cuda.is_available() else "reduced"
    parser.add_argument("--size", choices=SIZES, default=default, help="here, %(default)s")
    arguments = parser.parse_args()
    size = SIZES[arguments.size]
    try:
        collection = read_collection(arguments.folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {arguments.folder}: {error}")
    print(size)
    with casi.Client.local() as client:
        compare(client, collection, size, arguments.out / arguments.folder.resolve().name)


if __name__ == "__main__":
    main()
