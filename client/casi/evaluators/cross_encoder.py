"""A reranker as a scorer: `--scorer cross-encoder:MODEL`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from casi.errors import CasiError
from casi.pools import Candidate


class CrossEncoderScorer:
    """The model's logit is a candidate's `rank_score`, and the logit's sigmoid is its `value`.

    To keep the groups' own values, such as relevance labels, set `provides` to "rank_score".
    Other settings go to `sentence_transformers.CrossEncoder`.
    """

    name = "cross-encoder"
    uses_context = False
    secret_settings = ("token",)

    def __init__(
        self,
        model: str,
        *,
        provides: str | Sequence[str] = ("rank_score", "value"),
        batch_size: int = 32,
        **settings: Any,
    ) -> None:
        try:
            from sentence_transformers import CrossEncoder
        except ModuleNotFoundError as error:
            raise CasiError(f"{error}; install casi with its cross-encoder extra") from error
        self.provides = [provides] if isinstance(provides, str) else list(provides)
        self._batch_size = batch_size
        self._model = CrossEncoder(model, **settings)
        if self._model.num_labels != 1:
            raise CasiError(f"{model} gives {self._model.num_labels} scores for a pair, not one")
        self.version = f"{model}/{self._digest()}"

    def score(self, candidates: list[Candidate]) -> list[dict[str, float] | CasiError]:
        import torch

        pairs = [(each.query, each.text) for each in candidates if not missing_input(each)]
        logits = self._model.predict(
            pairs,
            batch_size=self._batch_size,
            activation_fn=torch.nn.Identity(),
            show_progress_bar=False,
        )
        logits = torch.as_tensor(logits, dtype=torch.float64)
        columns = {"rank_score": iter(logits.tolist()), "value": iter(logits.sigmoid().tolist())}
        return [
            missing_input(each) or {name: next(columns[name]) for name in self.provides}
            for each in candidates
        ]

    def _digest(self) -> str:
        """A name is not enough: a folder is trained over or edited, and a hub's branch moves."""
        from casi.context.weights import weights_digest

        model = self._model
        with tempfile.TemporaryDirectory() as folder:
            model.processor.save_pretrained(folder)  # the one complete statement of a tokenizer
            files = sorted(filter(Path.is_file, Path(folder).rglob("*")))
            described = [
                model.config.to_diff_dict() | {"transformers_version": None},
                [module.get_config_dict() for module in model],
                [model.max_seq_length, model.prompts, model.default_prompt_name],
                [file.read_bytes() for file in files],
            ]
        return weights_digest(model, described)


def missing_input(candidate: Candidate) -> CasiError | None:
    if not candidate.query:
        return CasiError("a reranker needs the group's query")
    if not candidate.text:
        return CasiError(f"a reranker needs texts, and candidate {candidate.key!r} has none")
    return None
