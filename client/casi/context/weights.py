"""Tells one model's weights from another's, for the version under which its answers are cached."""

from __future__ import annotations

import hashlib
import json

import torch

_SAMPLED = 256


def weights_digest(network: torch.nn.Module, described: object) -> str:
    """Of every weight, and of whatever else decides the model's output, `described` as JSON."""
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for name, weights in network.state_dict().items():
        digest.update(f"{name} {weights.dtype}".encode())
        digest.update(_as_bytes(weights))
    return digest.hexdigest()[:16]


def training_stamp(network: torch.nn.Module) -> str:
    """Changes when the model is trained, and takes milliseconds where a digest takes seconds.

    torch counts the writes to each tensor. It does not see those made through `.data` or a flat
    buffer, as by DeepSpeed, so a sample from across each tensor is read as well.
    """
    digest = hashlib.sha256()
    for weights in network.parameters():
        digest.update(b"%d " % (0 if weights.is_inference() else weights._version))
        flat = weights.detach().reshape(-1)
        digest.update(_as_bytes(flat[:: len(flat) // _SAMPLED | 1]))  # odd, to vary the column
    return digest.hexdigest()[:16]


def _as_bytes(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
