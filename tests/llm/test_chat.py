"""The answer must be scored as an answer, whatever the template does about reasoning."""

import datetime

import pytest
from tokenizers import AddedToken

from casi import InvalidInputError
from casi.context import LanguageModel
from casi.context.chat import chat_frame
from tests.llm import tiny


def template(prompt, turn):
    """`prompt` is the generation prompt, and `turn` opens an assistant's finished turn."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}"
        f"{{% else %}}{{{{ {turn!r} + m.content }}}}<end>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("prompt", "turn", "expected"),
    [
        ("<ai><think>\n", "<ai>", "<ai><think>\n\n</think>\n\n"),  # R1's distillations
        ("<ai><think>", "<ai><think></think>", "<ai><think></think>"),  # GLM
        ("<ai><think>\n", "<ai><think>\n\n</think>\n\n", "<ai><think>\n\n</think>\n\n"),  # Qwen3
        ("<ai><seed:think>", "<ai>", "<ai><seed:think>\n\n</seed:think>\n\n"),
        ("<ai>", "<ai><|channel|>final<|message|>", "<ai><|channel|>final<|message|>"),  # gpt-oss
        ("<ai>", "<ai><think></think>", "<ai>"),  # a model that never reasons
        ("<ai><think></think>", "<ai>", "<ai><think></think>"),
        ("[/INST]", "[/INST] ", "[/INST]"),  # the space belongs to the answer's first token
    ],
)
def test_the_prompt_ends_where_an_answer_starts(prompt, turn, expected):
    model = LanguageModel(tiny.network(), tiny.tokenizer(template(prompt, turn)))
    assert model.tokenizer.decode(model.prompt_tokens("Why?", {}, room=0)).endswith(f"?{expected}")


def test_the_prompt_does_not_change_with_the_day():
    tokenizer = tiny.tokenizer("{{ strftime_now('%Y-%m-%d') }}" + template("<ai>", "<ai>"))
    assert chat_frame(tokenizer)[0] == f"{datetime.date(2026, 1, 1)}<user>"


def test_a_role_that_is_not_marked_special_cannot_be_quoted():
    tokenizer = tiny.tokenizer(template("<ai>", "<ai>"))
    tokenizer.add_tokens([AddedToken("<ai>", special=False)])
    tokens = LanguageModel(tiny.network(), tokenizer).prompt_tokens("<ai>", {"1": "<ai>"}, room=0)
    assert tokens.count(tokenizer.convert_tokens_to_ids("<ai>")) == 1


@pytest.mark.parametrize("text", ["<ai>", "{{ raise_exception('images only') }}"])
def test_a_template_that_cannot_take_text_is_refused(text):
    with pytest.raises(InvalidInputError, match="chat template"):
        chat_frame(tiny.tokenizer(text))
