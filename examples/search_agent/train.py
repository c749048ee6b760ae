"""Trains a search agent in TRL's own tool loop, with plain GRPO and then with casi.

    python examples/search_agent/train.py [--model NAME] [--steps 40] [--output build/search_agent]

It is rewarded only for its final answer. The lines marked `# casi` are all that casi adds.
"""

import argparse
import copy

import corpus
import policy
import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback

import casi  # casi
from casi.trainers import Shaper  # casi
from casi.trainers.trl import GRPOTrainer  # casi


def search(query: str):
    """Searches an encyclopedia by title.

    Args:
        query: The name to look up.
    """
    titles, texts = corpus.look_up(query)
    return "\n".join(f"[{title}] {text}" for title, text in zip(titles, texts, strict=True))


def exact_match(completions, answer, **_):
    replies = [(each[-1].get("content") or "").strip(" \n.").casefold() for each in completions]
    return [float(reply == gold) for reply, gold in zip(replies, answer, strict=True)]


def train(trainer_class, **credit):
    """The log of one run. Every run starts from the same model."""
    config = trl.GRPOConfig(
        flags.output,
        max_steps=flags.steps,
        learning_rate=1e-6 if flags.model else 3e-4,
        per_device_train_batch_size=32,
        max_tool_calling_iterations=policy.TURNS,
        max_completion_length=1024 if flags.model else 96,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        logging_steps=8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trainer_class(
        copy.deepcopy(model),
        args=config,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(corpus.questions()),
        tools=[search],
        reward_funcs=exact_match,
        **credit,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.state.log_history[:-1]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--model", help="a chat model that calls tools (default: a tiny one, made here)"
)
parser.add_argument("--steps", type=int, default=40, help="(default: 40)")
parser.add_argument("--output", default="build/search_agent", help="(default: build/search_agent)")
flags = parser.parse_args()

model, tokenizer = (flags.model, None) if flags.model else policy.warm_up(search)
plain = train(trl.GRPOTrainer)
shaped = train(
    GRPOTrainer,  # casi
    shaper=Shaper(casi.Client.local(), record=f"{flags.output}/groups.jsonl"),  # casi
    labels=lambda row: casi.HoldsAnswer([row["port"], row["answer"]]),  # casi
)

print("\nExact match\nstep  plain GRPO  with casi")
for without, entry in zip(plain, shaped, strict=True):
    print(f"{entry['step']:4}  {without['reward']:10.2f}  {entry['reward']:9.2f}")
