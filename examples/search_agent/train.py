"""Trains a search agent in TRL's own tool loop, rewarded only for its final answer.

    python examples/search_agent/train.py [--model NAME] [--steps 40] [--output build/search_agent]

The lines marked `# casi` are all that casi adds to, or changes in, a plain GRPO job.
"""

import argparse

import corpus
import policy
import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig

import casi  # casi
from casi.trainers import Shaper  # casi
from casi.trainers.trl import GRPOTrainer  # casi


@casi.search_tool  # casi
def search(query: str):
    """Searches an encyclopedia by title.

    Args:
        query: The name to look up.
    """
    titles, texts = corpus.look_up(query)
    return casi.Action(keys=titles, texts=texts)  # casi


def exact_match(completions, answer, **_):
    replies = [messages[-1]["content"].strip(" \n.").casefold() for messages in completions]
    return [float(reply == gold) for reply, gold in zip(replies, answer, strict=True)]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--model", help="a chat model that calls tools (default: a tiny one, made here)"
)
parser.add_argument("--steps", type=int, default=40, help="(default: 40)")
parser.add_argument("--output", default="build/search_agent", help="(default: build/search_agent)")
flags = parser.parse_args()

model, tokenizer = (flags.model, None) if flags.model else policy.warm_up(search)
config = GRPOConfig(
    flags.output,
    max_steps=flags.steps,
    learning_rate=1e-6 if flags.model else 1e-3,
    per_device_train_batch_size=32,
    max_tool_calling_iterations=policy.TURNS,
    max_completion_length=1024 if flags.model else 96,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
    logging_steps=5,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
options = casi.Options(backend="pr_rerun", method="loo", beta=2, kappa=3)  # casi
shaper = Shaper(casi.Client.local(), options=options, record=f"{flags.output}/groups.jsonl")  # casi
trainer = GRPOTrainer(
    model,
    args=config,
    processing_class=tokenizer,
    train_dataset=Dataset.from_list(corpus.questions()),
    tools=[search],
    reward_funcs=exact_match,
    shaper=shaper,  # casi
    labels=lambda row: casi.HoldsAnswer(row["answer"]),  # casi
)
trainer.remove_callback(PrinterCallback)
trainer.train()

print("\nstep  exact match  rollouts shaped")
for entry in trainer.state.log_history[:-1]:
    print(f"{entry['step']:4}  {entry['reward']:11.2f}  {entry['casi/shaped_rollouts']:15.0f}")
