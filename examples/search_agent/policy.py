"""A tiny Llama that stands in for a pretrained model: it can call the tool, but searches badly.

It learns from demonstrations in which the facts are shuffled, so it has to read its answers.
Skilled ones come first, to teach it that, and then careless ones leave it wasting most searches.
"""

import random
import re

import corpus
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from trl.chat_template_utils import qwen2_5_chat_template

TURNS = 3
SKILLED, CARELESS = 0.9, 0.1  # the chances that a demonstrated search is the one needed
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
WORDS = [*corpus.SHIPS, *corpus.EXPORTS, *corpus.EXPORTS.values(), *corpus.GLOSSARY]
WORDS += ["<tool_call>", "</tool_call>", "assistant\n"]


def warm_up(tool, steps=600, seed=0):
    """A model and its tokenizer."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tokenizer = _tokenizer(tool, [_demonstration(tool, rng, 0.5) for _ in range(50)])
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.1,
            eos_token_id=tokenizer.eos_token_id,
        )
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in range(steps):
        skill = SKILLED if step < 0.75 * steps else CARELESS
        chats = [_demonstration(tool, rng, skill) for _ in range(16)]
        batch = tokenizer.apply_chat_template(chats, [tool], padding=True, return_tensors="pt")
        labels = batch["input_ids"].where(_by_assistant(batch["input_ids"], tokenizer), -100)
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model, tokenizer


def _by_assistant(ids, tokenizer):
    """Whether the last turn to open before each token is the assistant's, and is still open."""
    opened = (ids == tokenizer.convert_tokens_to_ids("assistant\n")).cumsum(dim=1)
    closed = opened.where(ids == tokenizer.eos_token_id, 0).cummax(dim=1).values
    return (opened > closed).roll(1, dims=1)


def _demonstration(tool, rng, skill):
    """Its other searches are for a word of the question that leads nowhere."""
    ship = rng.choice(corpus.SHIPS)
    port, goods = rng.choice(list(corpus.EXPORTS)), rng.choice(list(corpus.EXPORTS.values()))
    passages, hops = corpus.make_passages({ship: port}, {port: goods}), [ship, port]
    messages = corpus.prompt(ship)
    for _ in range(TURNS):
        if hops:
            query = hops.pop(0) if rng.random() < skill else rng.choice(list(corpus.GLOSSARY))
            call = {
                "type": "function",
                "function": {"name": tool.__name__, "arguments": {"query": query}},
            }
            messages += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": f"[{query}] {passages[query]}"},
            ]
    return [*messages, {"role": "assistant", "content": "unknown" if hops else goods}]


def _tokenizer(tool, chats):
    """Each name is one token, and so is most of the text between names, to keep chats short."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    texts = _wrapped(backend).apply_chat_template(chats, [tool], tokenize=False)
    between = re.split("|".join(map(re.escape, SPECIAL + WORDS)), SPECIAL[0].join(texts))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        between, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_tokens(WORDS)
    backend.add_special_tokens(SPECIAL)
    return _wrapped(backend, eos_token=SPECIAL[1], pad_token=SPECIAL[2])


def _wrapped(backend, **tokens):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=qwen2_5_chat_template, **tokens
    )
