import pytest

import coremill
from tests.support.chats import convert_tool_model


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """(bundle's path, transformers model, its tokenizer)"""
    return convert_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture
def bundle(tool_model):
    return coremill.load(tool_model[0])
