"""A real TRL job on a tiny Llama, with scripted completions.

As a script it is one rank of several: `job.py ADDRESS DEAD_ADDRESS FOLDER`.
"""

import json
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl.chat_template_utils

import casi
from casi.trainers import Shaper
from casi.trainers.trl import GRPOTrainer, value_reward
from tests.trainers import agent, world

GROUPS = {
    "first": [["red", "blue", "junk"], ["blue", "跑👟"], ["junk"], ["red", "red", "junk", "跑👟"]],
    "second": [[], ["junk", "red"], ["跑👟", "junk", "blue"], ["blue"]],
    "third": [["blue", "red"], ["junk", "跑👟"], ["red", "跑👟", "blue"], ["junk", "junk"]],
}
SIZE = 4


def scripted(**style):
    def rollout(prompts, trainer):
        first = trainer.accelerator.process_index * len(prompts)
        actions = [GROUPS[prompt][row % SIZE] for row, prompt in enumerate(prompts, first)]
        ids, _, masks = zip(*(world.written(each, **style) for each in actions), strict=True)
        return {
            "prompt_ids": [world.TOKENIZER.encode(prompt) for prompt in prompts],
            "completion_ids": [each.tolist() for each in ids],
            "logprobs": None,
            "env_mask": [each.tolist() for each in masks] if "tool_output" in style else None,
            "actions": actions,
        }

    return rollout


def true_reward(actions, **_):
    return [world.value(each) for each in actions]


def tiny_model(tokenizer):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            eos_token_id=tokenizer.eos_token_id,
            max_position_embeddings=8192,
        )
    )


def configuration(folder, **overrides):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "max_steps": 1,
        "learning_rate": 0.01,
        "shuffle_dataset": False,
        "num_generations": SIZE,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 128,
    }
    return trl.GRPOConfig(str(folder), **settings | overrides)


def script_generation(trainer, policy):
    def generate(input_ids, **_):
        turns = [torch.tensor(policy.next_turn(ids, n)) for n, ids in enumerate(input_ids)]
        padded = torch.nn.utils.rnn.pad_sequence(turns, True, trainer.processing_class.pad_token_id)
        return torch.cat([input_ids, padded], dim=1)

    trainer.model.generate, trainer.policy = generate, policy


def build(folder, shaper=None, config=(), **arguments):
    """casi's trainer, or TRL's own if there is no shaper."""
    tokenizer = arguments.get("processing_class", world.TOKENIZER)
    model = tiny_model(tokenizer)
    defaults = {
        "args": configuration(folder, **dict(config)),
        "train_dataset": datasets.Dataset.from_dict({"prompt": list(GROUPS)}),
        "processing_class": tokenizer,
        "rollout_func": scripted(),
    }
    if shaper is None:
        return trl.GRPOTrainer(model, **{"reward_funcs": true_reward} | defaults | arguments)
    ours = {
        "reward_funcs": value_reward,
        "retriever": casi.Retriever(world.search),
        "labels": lambda _: world.LABELS,
    }
    return GRPOTrainer(model, shaper=shaper, **defaults | ours | arguments)


def watch_advantages(trainer):
    """A list that gains each step's advantages, with the rows in input order."""
    seen, generate = [], trainer._generate_and_score_completions

    def watched(inputs):
        output = generate(inputs)
        seen.append(output["advantages"].clone())
        return output

    trainer._generate_and_score_completions = watched
    return seen


def one_step(trainer):
    seen = watch_advantages(trainer)
    trainer.train()
    return seen[0].numpy()


def logged(trainer, name):
    return next(entry[name] for entry in trainer.state.log_history if name in entry)


def agents_step(folder, address, rows=slice(None), **config):
    """The advantages of these rollouts of the scripted agent's group, in TRL's tool loop."""
    tokenizer = agent.tokenizer(trl.chat_template_utils.qwen3_chat_template)
    rollouts = agent.script(agent.json_call)[rows]
    config |= {"per_device_train_batch_size": len(rollouts), "gradient_accumulation_steps": 1}
    with casi.Client(address) as client:
        trainer = build(
            folder,
            Shaper(client, trust=1.0),
            config | {"max_completion_length": 2048},
            processing_class=tokenizer,
            train_dataset=datasets.Dataset.from_dict(
                {"prompt": [[{"role": "user", "content": "?"}]]}
            ),
            tools=[agent.search, agent.sql],
            labels=lambda _: agent.LABELS,
            rollout_func=None,
            retriever=None,
        )
        script_generation(trainer, agent.Policy(tokenizer, rollouts))
        return one_step(trainer).tolist()


def run_rank(address, dead_address, folder):
    """Reports on a rewriter's step, an agent's, one whose retriever fails, and an outage."""
    folder, searched = Path(folder), []

    def search(text):
        searched.append(text)
        return world.search(text)

    def job(shaper, retrieve):
        config = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        return build(folder, shaper, config, retriever=casi.Retriever(retrieve))

    trainer = job(world.shaper(address, record=folder / "groups.jsonl"), search)
    seen = watch_advantages(trainer)
    trainer.train()
    rank = trainer.accelerator.process_index
    report = {"advantages": seen[0].tolist(), "searched": searched, "errors": []}
    report["agent"] = agents_step(
        folder, address, slice(2 * rank, 2 * rank + 2), ddp_backend="gloo"
    )
    for failing in (
        job(world.shaper(address), lambda text: 1 / 0 if rank else world.search(text)),
        job(world.shaper(dead_address, timeout=0.2), world.search),
    ):
        try:
            failing.train()
        except casi.CasiError as error:
            report["errors"].append(repr(error))
    (folder / f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
