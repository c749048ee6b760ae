"""A causal language model with its tokenizer and prompt, shared by the generator and the probe."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from casi.context.prompts import DEFAULT_TEMPLATE, Prompt
from casi.errors import CasiError, InvalidInputError

try:
    import torch
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        DynamicCache,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
except ModuleNotFoundError as error:
    raise CasiError(f"{error}; in casi's folder, run pip install '.[llm]'") from error

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MESSAGE = "\0message\0"


class LanguageModel:
    """Wraps a transformers model without copying it. Use `load` to start from a name."""

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        prompt: str = DEFAULT_TEMPLATE,
    ) -> None:
        if not _can_rewind(network):
            raise InvalidInputError(
                f"{type(network).__name__} has no key-value cache that can be rewound; "
                "use a decoder-only attention model"
            )
        self.network = network
        self.tokenizer = tokenizer
        self.prompt = Prompt(prompt)
        config = network.config.get_text_config()
        self.window: int = (
            getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        )
        # Rendered once, because some chat templates write today's date.
        self._before, _, self._after = _chat_frame(tokenizer).partition(_MESSAGE)
        self._special = _special_token_pattern(tokenizer)
        self._longest_token = max(map(len, tokenizer.get_vocab()))

    @classmethod
    def load(
        cls,
        name: str,
        *,
        revision: str = "main",
        device: str | None = None,
        dtype: str = "float32",
        prompt: str = DEFAULT_TEMPLATE,
    ) -> LanguageModel:
        """Loads a Hugging Face model or a folder, by default onto CUDA if there is one."""
        if dtype not in _DTYPES:
            raise InvalidInputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            network = AutoModelForCausalLM.from_pretrained(
                name, revision=revision, dtype=_DTYPES[dtype]
            ).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        # A build of torch without CUDA says so with an AssertionError.
        except (AssertionError, OSError, RuntimeError, ValueError) as error:
            raise InvalidInputError(f"cannot load the model {name!r}: {error}") from error
        return cls(network, tokenizer, prompt=prompt)

    def prompt_tokens(self, question: str, passages: Mapping[str, str], *, room: int) -> list[int]:
        """The prompt, up to where the answer starts. `room` more tokens must fit in the window."""
        tokens = self._encode(self._before, self.prompt.render(question, passages), self._after)
        if len(tokens) + room > self.window:
            raise InvalidInputError(
                f"a prompt of {len(tokens):,} tokens and an answer of {room:,} do not fit the "
                f"model's window of {self.window:,}; use fewer or shorter passages"
            )
        return tokens

    def answer_tokens(self, answer: str) -> list[int]:
        """The answer alone, with no end marker, so that every prompt scores the same tokens."""
        return self._encode("", answer, "")

    def _encode(self, before: str, text: str, after: str) -> list[int]:
        if len(text) > self.window * self._longest_token:
            raise InvalidInputError(
                f"{len(text):,} characters cannot fit the model's window of {self.window:,} tokens"
            )
        # A passage that quotes "<|im_end|>" must not end the user's turn.
        text = self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)
        return list(
            self.tokenizer.encode(before + text + after, add_special_tokens=False, verbose=False)
        )

    @property
    def epsilon(self) -> float:
        """The relative rounding of the model's dtype."""
        return float(torch.finfo(self.network.dtype).eps)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turns off dropout and gradients, and gives the model back as its trainer left it."""
        training = [module for module in self.network.modules() if module.training]
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def fingerprint(self) -> str:
        """A digest of all that decides a probability. It reads every weight, as they are now."""
        config = self.network.config.to_diff_dict()
        config.pop("transformers_version", None)
        sample = self._before + self.prompt.render("a", {"b": "c", "d": "e"}) + self._after
        described = [config, self.tokenizer.get_vocab(), self.prompt.template, sample]
        digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
        for name, weights in self.network.state_dict().items():
            digest.update(f"{name} {weights.dtype}".encode())
            digest.update(weights.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:16]


def _can_rewind(network: PreTrainedModel) -> bool:
    """A recurrent layer, for one, folds the past into a state that cannot be taken apart."""
    layers = {type(layer) for layer in DynamicCache(config=network.config).layers}
    plain = layers <= {DynamicLayer, DynamicSlidingWindowLayer}
    return plain and not network.config.is_encoder_decoder


def _chat_frame(tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.chat_template is None:
        return f"{tokenizer.bos_token or ''}{_MESSAGE}\nAnswer:\n"
    frame = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE}],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
    )
    return str(frame)


def _special_token_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, special)) or "(?!)")
