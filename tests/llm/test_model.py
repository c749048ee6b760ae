import shutil

import pytest

from casi import InvalidInputError
from casi.context import LanguageModel
from harness.small_tokenizers import END
from tests.llm import tiny
from tests.llm.tiny import PASSAGES, QUESTION


def test_the_prompt_is_the_chat_template_with_fixed_labels(model):
    tokens = model.prompt_tokens("Why?", {"1": "a", "3": "c"}, room=0)
    assert model.tokenizer.decode(tokens).endswith(
        f"\n\n[1] a\n\n[3] c\n\nQuestion: Why?{END}<assistant>"
    )


def test_a_model_without_a_chat_template_gets_plain_text():
    model = LanguageModel(tiny.network(), tiny.tokenizer(None), prompt="$passages$question")
    tokens = model.prompt_tokens("Why?", {"1": "a"}, room=0)
    assert model.tokenizer.decode(tokens) == "[1] a\n\nWhy?\nAnswer:\n"


def test_users_text_cannot_hold_a_control_token(model):
    end = model.tokenizer.eos_token_id
    assert model.prompt_tokens(END, {END: END + END}, room=0).count(end) == 1
    assert end not in model.answer_tokens(f"a{END}")


def test_the_window_may_be_filled_but_not_passed(model):
    room = tiny.WINDOW - len(tiny.plain_prompt(model, PASSAGES))
    assert model.prompt_tokens(QUESTION, PASSAGES, room=room) == tiny.plain_prompt(model, PASSAGES)
    with pytest.raises(InvalidInputError, match="do not fit"):
        model.prompt_tokens(QUESTION, PASSAGES, room=room + 1)


def test_the_fingerprint_follows_what_decides_a_probability(folder, model, tmp_path):
    same = [
        LanguageModel.load(str(shutil.copytree(folder, tmp_path / "copy")), device="cpu"),
        model,
    ]
    others = [
        LanguageModel.load(folder, dtype="bfloat16"),
        LanguageModel.load(folder, prompt="$question $passages"),
        LanguageModel(tiny.network(seed=1), model.tokenizer),
        LanguageModel(tiny.network(rms_norm_eps=0.1), model.tokenizer),
        LanguageModel(tiny.network(), model.tokenizer),
        LanguageModel(model.network, tiny.tokenizer("{{ messages[0].content }}")),
    ]
    assert len({each.fingerprint() for each in same}) == 1
    assert len({each.fingerprint() for each in others}) == len(others)
    assert model.fingerprint() not in {each.fingerprint() for each in others[:4]}


@pytest.mark.parametrize(
    "settings", [{"dtype": "int4"}, {"device": "abacus"}, {"device": "cuda:99"}]
)
def test_bad_settings_get_a_plain_error(folder, settings):
    with pytest.raises(InvalidInputError):
        LanguageModel.load(folder, **settings)
