"""Which models may reuse keys and values, and how far. Any other gets plain forward passes.

Nothing in a model says whether its cache equals a plain pass, and some differ only on long inputs.
So a family is listed only once the tests hold it to plain passes over its whole window.
"""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PretrainedConfig

ATTENTION_FAMILIES = frozenset(
    """
    apertus arcee bloom cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 falcon
    gemma gemma2 gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox
    gpt_oss gptj granite granitemoe hunyuan_v1_dense llama llama4_text minimax_m2 ministral
    ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
HYBRID_FAMILIES = frozenset(
    """
    falcon_h1 granitemoehybrid jamba lfm2 qwen3_5_moe_text qwen3_5_text qwen3_next
    """.split()  # noqa: SIM905
)


class Reuse(enum.Enum):
    PREFIX = "any prefix of the last sequence"
    NEXT_TOKEN = "the whole of it, for one more token: a recurrent state cannot be rewound"
    NONE = "nothing"


def reuse(config: PretrainedConfig) -> Reuse:
    text = config.get_text_config()
    remote_code = not type(config).__module__.startswith("transformers.")
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if remote_code or bidirectional or not getattr(text, "is_causal", True):
        return Reuse.NONE
    if text.model_type in ATTENTION_FAMILIES:
        return Reuse.PREFIX
    return Reuse.NEXT_TOKEN if text.model_type in HYBRID_FAMILIES else Reuse.NONE


def longest_short_pass(config: PretrainedConfig) -> float:
    """Past this length, LongRoPE turns every position, even the first, by other frequencies."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope" or "long_mscale" in each:
            return int(each["original_max_position_embeddings"])
    return math.inf
