import pytest

from casi import InvalidInputError
from casi.context.prompts import PromptTemplate


def test_users_text_is_not_read_as_a_template():
    rendered = PromptTemplate("$$ ${passages}Q: $question").render(
        "$passages?", {"7": "$question {x}"}
    )
    assert rendered == "$ [7] $question {x}\n\nQ: $passages?"


@pytest.mark.parametrize("template", ["$question", "$passages", "$passages $question $5", None])
def test_a_template_must_place_both_parts(template):
    with pytest.raises(InvalidInputError, match="must hold"):
        PromptTemplate(template)
