"""Downloads, by the real client from a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import huggingface_hub.constants
import pytest

import convert.hub
from convert import CheckpointError, convert_checkpoint, open_checkpoint, plan_conversion, survey
from minimax_jax import LLM, InputError
from tests import tiny
from tests.convert.helpers import INDEX, SHARD, assert_same_bits, edit_json, read_all, rename_shard, stored_tensors
from tests.support import SMALL_FLAGS

REPO = "someone/model"
COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    """Serves one folder as `REPO`. With an `outage` it answers with that status, hangs up, or stays silent."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.outage, self.requests, self.downloads = folder, None, 0, set()
        self.closing = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        if hub.outage == "silent":
            hub.closing.wait()
        elif hub.outage == "hangs up":
            return
        elif hub.outage:
            self.reply(b"", hub.outage)
        elif path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            self.reply(json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{REPO}"):
            self.reply(
                json.dumps({"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
            )
        elif path.startswith(f"/{REPO}/resolve/"):
            name = path.rpartition("/")[2]
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                self.reply(files[name][first : last + 1], 206)
            else:
                hub.downloads.add(name)
                self.reply(files[name])
        else:
            self.reply(b"", 404)

    do_HEAD = do_GET

    def reply(self, data, status=200):
        self.send_response(status)
        for header, value in {"Content-Length": len(data), "ETag": digest(data), "X-Repo-Commit": COMMIT}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    server = Hub(source)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


@pytest.mark.parametrize("options", [{"tensor_parallel_size": 3}, {"max_model_len": 10**9}], ids=str)
def test_options_that_cannot_work_are_refused_before_the_download(hub, options):
    with pytest.raises(InputError, match=next(iter(options))):
        LLM(REPO, **options)
    assert hub.downloads == {"config.json", INDEX}


def test_only_what_is_needed_is_downloaded(hub, tmp_path):
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("modeling.py", "pytorch_model.bin", "draft.safetensors", "README.md"):
        (hub.folder / name).write_text("not needed")
    folder = convert_checkpoint(REPO, tmp_path / "out")
    assert hub.downloads == needed
    assert_same_bits(read_all(open_checkpoint(folder)), stored_tensors("m2", attn_type_list=[1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", sliding_window=8), "sliding_window"),
        (lambda folder: edit_json(folder / "config.json", num_local_experts=9), "lacks tensors"),
        (lambda folder: rename_shard(folder, f"../{SHARD}"), "outside its folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / SHARD).unlink(), f"has no {SHARD}"),
    ],
)
def test_refusals_come_before_the_weights(hub, spoil, message):
    spoil(hub.folder)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(REPO)
    assert hub.downloads <= {"config.json", INDEX}


def assert_no_weights_came(hub):
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_dry_run_fetches_only_the_headers_of_the_weights(hub, tmp_path):
    plan, local = (plan_conversion(source, tmp_path / "out") for source in (REPO, hub.folder))
    assert (plan.download_bytes, plan.total_bytes, local.download_bytes) == (local.total_bytes, local.total_bytes, 0)
    assert_no_weights_came(hub)
    open_checkpoint(REPO)
    assert plan_conversion(REPO, tmp_path / "out").download_bytes == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", intermediate_size=40), "has shape"),
        (lambda folder: (folder / SHARD).write_text("not a shard"), f"header of {SHARD}"),
        (lambda folder: tiny.write_checkpoint(folder, "m2-fp8", num_hidden_layers=1), "already quantised"),
    ],
)
def test_a_conversion_judges_the_headers_before_the_download(hub, tmp_path, spoil, message):
    spoil(hub.folder)
    with pytest.raises(CheckpointError, match=message):
        convert_checkpoint(REPO, tmp_path / "out", quantize="fp8")
    assert_no_weights_came(hub)


def test_the_download_and_the_result_must_fit_together(hub, tmp_path, monkeypatch):
    plan = plan_conversion(REPO, tmp_path / "out")
    monkeypatch.setattr(survey, "free_bytes", lambda place: plan.needed_bytes + plan.download_bytes - 1)
    with pytest.raises(CheckpointError, match=r"the result needs .* and the download needs"):
        convert_checkpoint(REPO, tmp_path / "out")
    assert_no_weights_came(hub)


def test_the_destination_is_checked_before_any_request(hub, tmp_path):
    with pytest.raises(CheckpointError, match="already exists"):
        convert_checkpoint(REPO, tmp_path)
    assert hub.requests == 0


def test_a_folder_wins_over_a_hub_id_of_the_same_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hub.folder, REPO)
    assert open_checkpoint(REPO).folder == tmp_path / REPO
    assert hub.requests == 0


def test_a_mistyped_name_is_reported_as_a_path_too(hub):
    with pytest.raises(CheckpointError, match=r"no folder models/typo, and the Hugging Face Hub.*404"):
        open_checkpoint("models/typo")


@pytest.mark.parametrize("outage", [503, "hangs up", "silent"])
def test_an_unreachable_hub_is_not_retried(hub, outage, monkeypatch):
    if outage == "silent":
        monkeypatch.setattr(convert.hub, "_TIMEOUT_SECONDS", 0.2)
    hub.outage = outage
    with pytest.raises(CheckpointError, match=f"no folder {REPO}, the Hugging Face Hub cannot be reached"):
        open_checkpoint(REPO)
    assert hub.requests <= 1


def test_the_demo_says_that_the_hub_is_unreachable_and_runs_the_small_hybrid(hub, command):
    hub.outage = 503
    status, out, err = command("demo", *SMALL_FLAGS)
    assert (status, out) == (0, "The capital of France is Paris.\n")
    assert "Hub cannot be reached" in err
    assert "the package's own hybrid" in err

    before = hub.requests
    assert command("demo", "--offline", "--prompt", "What is 7+5?", *SMALL_FLAGS)[:2] == (0, "7+5 is 12.\n")
    assert hub.requests == before


@pytest.mark.parametrize("lost", [SHARD, "generation_config.json"])
def test_an_unreachable_hub_uses_the_cache_only_if_it_is_whole(hub, caplog, lost):
    folder = open_checkpoint(REPO).folder
    hub.outage = 503
    assert open_checkpoint(REPO).folder == folder
    assert "comes from the local cache" in caplog.text

    (folder / lost).unlink()
    with pytest.raises(CheckpointError, match="no whole copy"):
        open_checkpoint(REPO)
