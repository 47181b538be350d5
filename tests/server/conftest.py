import contextlib

import openai
import pytest

from benchmarks.serving.process import Server
from tests import tiny
from tests.chat.helpers import M2_LIKE
from tests.support import SMALL_FLAGS

KEY = "open-sesame"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A hybrid that speaks M2's format."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("served"), "hybrid")
    (folder / "chat_template.jinja").write_text(M2_LIKE)
    return folder


@contextlib.contextmanager
def running(model, *flags, module="tests.server.scripted"):
    with Server(model, *SMALL_FLAGS, "--served-model-name", "tiny", *flags, module=module) as server:
        yield server


def client_of(server, key=KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http)
