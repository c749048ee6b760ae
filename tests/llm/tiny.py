"""Tiny random models, and the slow, obvious definitions that the fast paths are held to."""

import itertools

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from casi import Pool
from harness import small_tokenizers
from harness.small_tokenizers import END

QUESTION = "Which shoes?"
ANSWER = "Trail shoes, in red."
# Together they are longer than one of the cache's chunks.
PASSAGES = {
    "1": "Trail shoes grip on mud and wet rock. " * 4,
    "2": "Road shoes are light.",
    "3": "跑步鞋 👟 come in red and blue. " * 3,
    "4": "Road shoes are light.",
}
WINDOW = 1024
_CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(chat_template=_CHAT):
    return PreTrainedTokenizerFast(
        tokenizer_object=small_tokenizers.byte_level(),
        eos_token=END,
        pad_token=END,
        chat_template=chat_template,
    )


def network(kind="llama", seed=0, **config):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer()),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=WINDOW,
        initializer_range=0.3,  # large, so that the context matters
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
        **config,
    )
    return AutoModelForCausalLM.from_config(config).eval()


def pool(passages, answer=ANSWER, question=QUESTION):
    keys, texts = list(passages), list(passages.values())
    return Pool(question, {"answer": answer}, keys, np.zeros(len(keys)), texts=texts)


def subsets(passages):
    sizes = range(1, len(passages) + 1)
    return [dict(s) for n in sizes for s in itertools.combinations(passages.items(), n)]


def plain_prompt(model, passages, question=QUESTION):
    message = {"role": "user", "content": model.prompt.render(question, passages)}
    chat = model.tokenizer.apply_chat_template([message], add_generation_prompt=True)
    return chat["input_ids"]


@torch.no_grad()
def plain_log_prob(model, passages, answer=ANSWER):
    """The mean over the answer's tokens, from one plain pass."""
    prompt, target = plain_prompt(model, passages), model.tokenizer.encode(answer)
    tokens = torch.tensor([prompt + target], device=model.network.device)
    logits = model.network(tokens).logits[0, len(prompt) - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, tokens[0, len(prompt) :]).item()


def plain_value(model, passages, answer=ANSWER):
    return plain_log_prob(model, passages, answer) - plain_log_prob(model, {}, answer)


def plain_leave_one_out(model, passages, answer=ANSWER):
    others = [{k: v for k, v in passages.items() if k != gone} for gone in passages]
    whole = plain_log_prob(model, passages, answer)
    return [whole - plain_log_prob(model, subset, answer) for subset in others]
