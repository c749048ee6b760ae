"""Sentence embeddings for the schedulers that need facets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from casi.errors import CasiError, InvalidInputError

DEFAULT_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"

Embedder = Callable[[list[str]], ArrayLike]
"""Gives a vector for each text."""


def load_embedder(name: str = DEFAULT_EMBEDDER, *, device: str | None = None) -> Embedder:
    """Loads a sentence-transformers model, by name or from a folder."""
    try:
        from sentence_transformers import SentenceTransformer
    except ModuleNotFoundError as error:
        raise CasiError(f"{error}; in casi's folder, run pip install '.[llm]'") from error
    try:
        model = SentenceTransformer(name, device=device)
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidInputError(f"cannot load the embedder {name!r}: {error}") from error
    return partial(model.encode, show_progress_bar=False)
