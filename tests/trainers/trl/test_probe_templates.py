"""The probe on the real chat templates that TRL ships."""

from pathlib import Path

import pytest
import trl

from casi.context.chat import chat_frame
from tests.llm import tiny

TEMPLATES = Path(trl.__file__).with_name("chat_templates")


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n"),
        ("deepseekv3", "<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("qwen2_5", "<|im_start|>assistant\n"),
        ("llama3", "assistant<|end_header_id|>\n\n"),
    ],
)
def test_the_prompt_ends_outside_reasoning(name, ending):
    path = TEMPLATES / f"{name}.jinja"
    if not path.exists():
        pytest.skip("this version of TRL does not ship it")
    tokenizer = tiny.tokenizer(path.read_text())
    tokenizer.bos_token = tokenizer.eos_token
    assert chat_frame(tokenizer)[1].endswith(ending)
