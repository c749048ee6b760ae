"""A causal language model with its tokenizer and prompt, shared by the generator and the probe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from casi.context.chat import chat_frame, control_tokens
from casi.context.families import Reuse, reuse
from casi.context.prompts import DEFAULT_TEMPLATE, PromptTemplate
from casi.errors import CasiError, InvalidInputError

try:
    import torch
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )

    from casi.context.weights import weights_digest
except ModuleNotFoundError as error:
    raise CasiError(f"{error}; in casi's folder, run pip install '.[llm]'") from error

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_WINDOW_NAMES = "max_position_embeddings", "max_seq_len", "max_target_positions"


class LanguageModel:
    """Wraps a transformers model without copying it. Use `load` to start from a name."""

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        prompt: str = DEFAULT_TEMPLATE,
    ) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.prompt = PromptTemplate(prompt)
        if not self._is_causal():
            raise InvalidInputError(
                f"{type(network).__name__} would see the answer that it is to predict; "
                "use a causal, decoder-only model"
            )
        config = network.config.get_text_config()
        limits = (getattr(config, name, None) for name in _WINDOW_NAMES)
        self.window: int = next(filter(None, limits), tokenizer.model_max_length)
        self._before, self._after = chat_frame(tokenizer)
        self._special = control_tokens(tokenizer, self._before + self._after)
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

    def _is_causal(self) -> bool:
        """Whether the first logits stay the same when the later tokens change."""
        if self.network.config.is_encoder_decoder:
            return False
        if reuse(self.network.config) is not Reuse.NONE:
            return True
        inputs = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]], device=self.network.device)
        with self.inference():
            first, second = self.network(inputs, use_cache=False).logits[:, :2].float()
        rounding = max(1e-5, 8 * self.epsilon) * first.abs().max()
        return not (first - second).abs().max() > rounding

    def fingerprint(self) -> str:
        """A digest of all that decides a probability. It reads every weight, as they are now."""
        config = self.network.config.to_diff_dict()
        config.pop("transformers_version", None)
        sample = self._before + self.prompt.render("a", {"b": "c", "d": "e"}) + self._after
        described = [config, self.tokenizer.get_vocab(), self.prompt.template, sample]
        return weights_digest(self.network, described)
