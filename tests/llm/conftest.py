import pytest
import torch

from casi.context import LanguageModel
from tests.llm import tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny random Llama, saved as a user's model would be."""
    path = tmp_path_factory.mktemp("model")
    tiny.network().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def model(folder, device):
    return LanguageModel.load(folder, device=device)
