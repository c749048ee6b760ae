"""The models that the context benchmarks share, set up to run quickly on one CPU core."""

import argparse

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from casi.context.model import LanguageModel

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--embedder", default=SMALL_EMBEDDER)
    parser.add_argument("--dtype", default="bfloat16")


def load_model(arguments: argparse.Namespace) -> LanguageModel:
    model = LanguageModel.load(arguments.model, dtype=arguments.dtype)
    network = model.network
    if network.device.type == "cpu" and network.config.model_type == "llama":
        AttentionInterface.register("products", _attention)
        AttentionMaskInterface.register("products", eager_mask)
        network.set_attn_implementation("products")
    return model


def _attention(module, queries, keys, values, mask, scaling, **_):
    """Causal attention for one sequence, as two products.

    On AMD processors torch's fused kernel leaves the bfloat16 instructions unused.
    """
    _, heads, length, size = queries.shape
    scores = (queries * scaling).reshape(keys.shape[1], -1, size) @ keys[0].mT
    if length > 1:
        scores.view(heads, length, -1)[..., -length:] += mask[0, 0, :, -length:]
    mixed = torch.softmax(scores, dim=-1) @ values[0]
    return mixed.view(1, heads, length, size).transpose(1, 2).contiguous(), None
