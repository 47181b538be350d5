"""Downloads, by the real client from a stand-in for the Hub on loopback."""

import hashlib
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import huggingface_hub.constants
import pytest

import convert.hf.repository
import minimax_jax
from convert import CheckpointError, convert_checkpoint, open_checkpoint, plan_conversion
from convert.drafts.opening import inspect_draft
from convert.io import space
from convert.tuning import identify, save_tuned, with_new_adapter
from minimax_jax import LLM, InputError
from minimax_jax.demo import SOURCE
from tests import tiny, tiny_drafts
from tests.convert.helpers import (
    INDEX,
    SHARD,
    assert_same_bits,
    contents,
    edit_json,
    read_all,
    rename_shard,
    stored_tensors,
)
from tests.convert.test_restate import write_llama
from tests.support import SMALL_FLAGS, small_llm

REPO = "someone/model"
COMMIT, LATER = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    """A mirror that serves files by name, and answers a bare 404 to everything else, listings included.

    With an `outage` it answers with that status, hangs up, stays silent or shows a sign-in page. A file in `refused`
    gets that status.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.outage, self.requests, self.downloads = folder, None, 0, set()
        self.repo, self.commits, self.refs, self.refused = REPO, {COMMIT: folder}, {"main": COMMIT}, {}
        self.closing = threading.Event()

    def commit(self, folder):
        """Move main to a new commit, and tag the old one."""
        self.commits[LATER], self.refs = folder, {"main": LATER, "refs/pr/1": COMMIT}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        repo, _, rest = urlsplit(self.path).path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.refs.get(revision, revision)
        if hub.outage == "silent":
            hub.closing.wait()
        elif hub.outage == "hangs up":
            return
        elif hub.outage == "sign-in page":
            self.reply(b"<html>Sign in</html>")
        elif status := hub.outage or hub.refused.get(name):
            self.reply(b"", status)
        elif repo != hub.repo or commit not in hub.commits or not (hub.commits[commit] / name).is_file():
            self.reply(b"", 404)
        else:
            data = (hub.commits[commit] / name).read_bytes()
            headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                return self.reply(data[first : last + 1], 206, headers)
            if self.command == "GET":
                hub.downloads.add(name)
            self.reply(data, 200, headers)

    do_HEAD = do_GET

    def reply(self, data, status=200, headers=()):
        self.send_response(status)
        for header, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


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


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [("not JSON", {}, "line 1: It is not valid JSON"), ('{"text": "Hi"}', {"dtype": "float16"}, "underflow")],
)
def test_finetune_checks_its_data_and_options_before_the_download(hub, tmp_path, line, options, message):
    (tmp_path / "data.jsonl").write_text(line)
    with pytest.raises(InputError, match=message):
        minimax_jax.finetune(REPO, tmp_path / "data.jsonl", tmp_path / "out", **options)
    assert_no_weights_came(hub)


def test_a_download_dir_takes_the_place_of_the_cache(hub, tmp_path):
    LLM(REPO, tokenizer=REPO, download_dir=tmp_path / "models", tensor_parallel_size=1)
    assert list((tmp_path / "models").glob(f"models--*/snapshots/*/{SHARD}"))
    assert not (tmp_path / "cache").exists()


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
        (lambda folder: tiny.write_checkpoint(folder, "m2-fp8", num_hidden_layers=1), "already quantized"),
    ],
)
def test_a_conversion_judges_the_headers_before_the_download(hub, tmp_path, spoil, message):
    spoil(hub.folder)
    with pytest.raises(CheckpointError, match=message):
        convert_checkpoint(REPO, tmp_path / "out", quantize="fp8")
    assert_no_weights_came(hub)


def test_the_download_and_the_result_must_fit_together(hub, tmp_path, monkeypatch):
    plan = plan_conversion(REPO, tmp_path / "out")
    monkeypatch.setattr(space, "free_bytes", lambda place: plan.needed_bytes + plan.download_bytes - 1)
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


@pytest.mark.parametrize("outage", [503, "hangs up", "silent", "sign-in page"])
def test_an_unreachable_hub_is_not_retried(hub, outage, monkeypatch):
    if outage == "silent":
        monkeypatch.setattr(convert.hf.repository, "_TIMEOUT_SECONDS", 0.2)
    hub.outage = outage
    with pytest.raises(CheckpointError, match=f"no folder {REPO}, the Hugging Face Hub cannot be reached"):
        open_checkpoint(REPO)
    assert hub.requests <= 1


@pytest.fixture
def demo_hub(hub, tmp_path):
    hub.repo, hub.commits[COMMIT] = SOURCE, write_llama(tmp_path / "llama")
    hub.folder = hub.commits[COMMIT]
    return hub


def test_the_demo_needs_no_listing(demo_hub, command, tmp_path):
    status, _, err = command("demo", "--output", tmp_path / "demo", "--max-tokens", 2, *SMALL_FLAGS)
    assert status == 0
    assert "--offline" not in err
    config = open_checkpoint(tmp_path / "demo/orbax").config
    assert (config.mixers, config.head_dim, config.rotary_dim) == (("softmax", "softmax"), 128, 64)


def test_the_demo_says_that_the_hub_is_unreachable_and_runs_the_small_hybrid(hub, command):
    hub.outage = 503
    status, out, err = command("demo", *SMALL_FLAGS)
    assert (status, out) == (0, "The capital of France is Paris.\n")
    assert "Hub cannot be reached" in err
    assert "the package's own hybrid" in err

    before = hub.requests
    assert command("demo", "--offline", "--prompt", "What is 7+5?", *SMALL_FLAGS)[:2] == (0, "7+5 is 12.\n")
    assert hub.requests == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda hub: setattr(hub, "outage", 404), "HTTP 404"),
        (lambda hub: setattr(hub, "outage", 401), "HTTP 401"),
        (lambda hub: setattr(hub, "outage", "sign-in page"), "sign-in page"),
        (lambda hub: hub.refused.update({"model.safetensors": 403}), "403"),
        (lambda hub: (hub.folder / "model.safetensors").write_text("cut short"), "truncated or damaged"),
        (lambda hub: (hub.folder / "config.json").write_text("<html>"), "config.json"),
        (lambda hub: (hub.folder / "tokenizer.json").write_text("<html>"), "tokenizer"),
        (lambda hub: (hub.folder / "chat_template.jinja").unlink(), "no chat template"),
    ],
)
def test_the_demo_goes_on_offline_whatever_the_hub_does(demo_hub, command, tmp_path, monkeypatch, spoil, cause):
    spoil(demo_hub)
    monkeypatch.setattr(sys.modules["minimax_jax.cli.demo"], "start", lambda *_: sys.exit("would load"))
    status, _, err = command("demo", "--output", tmp_path / "demo")
    assert status == "would load"
    assert cause in next(line for line in err.splitlines() if "goes on as with --offline" in line)
    assert "lightning" in open_checkpoint(tmp_path / "demo/orbax").config.mixers


def test_a_small_file_that_is_refused_is_not_taken_to_be_absent(hub):
    hub.refused["generation_config.json"] = 403
    with pytest.raises(CheckpointError, match=r"Downloading .* failed: .*403"):
        open_checkpoint(REPO)


@pytest.fixture
def later(tmp_path):
    """The model as a later commit has it, with other weights."""
    (tmp_path / "later").mkdir()
    return tiny.write_checkpoint(tmp_path / "later", "m2", num_hidden_layers=1, attn_type_list=[1], intermediate_size=8)


def test_every_file_comes_from_the_commit_that_was_checked(hub, later):
    checkpoint = open_checkpoint(REPO, before_download=lambda config: hub.commit(later))
    assert_same_bits(read_all(checkpoint), read_all(open_checkpoint(hub.folder)))


def refuse(config):
    raise InputError("too large")


@pytest.mark.parametrize("look", ["dry run", "plan", "refused", "interrupted"])
def test_a_look_at_a_later_commit_leaves_the_cached_model_loadable(hub, later, tmp_path, command, look):
    folder = open_checkpoint(REPO).folder
    hub.commit(later)
    if look == "dry run":
        assert plan_conversion(REPO, tmp_path / "out").download_bytes
    elif look == "plan":
        assert command("plan", REPO)[0] == 0
    else:
        hub.refused = {file.name: 403 for file in later.glob("*.safetensors")}
        with pytest.raises((InputError, CheckpointError)):
            open_checkpoint(REPO, before_download=refuse if look == "refused" else id)
    hub.outage, hub.refused = 503, {}
    assert open_checkpoint(REPO).folder == folder

    hub.outage = None
    assert open_checkpoint(REPO).folder.name == LATER
    hub.outage = 503
    assert open_checkpoint(REPO).folder.name == LATER


def test_a_commit_that_keeps_the_weights_costs_no_download(hub, tmp_path):
    open_checkpoint(REPO)
    hub.commit(hub.folder)
    hub.downloads.clear()
    assert plan_conversion(REPO, tmp_path / "out").download_bytes == 0
    assert not hub.downloads


def test_a_plan_works_offline_after_one_online(hub, command, monkeypatch):
    online = command("plan", REPO)[:2]
    assert_no_weights_came(hub)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    before = hub.requests
    assert command("plan", REPO)[:2] == online
    assert hub.requests == before


@pytest.mark.parametrize("revision", ["refs/pr/1", COMMIT])
def test_a_revision_is_fetched_and_then_found_offline(hub, later, revision):
    hub.commit(later)
    assert minimax_jax.load(REPO, revision=revision).config == open_checkpoint(hub.folder).config
    assert open_checkpoint(REPO).config == open_checkpoint(later).config
    hub.outage = 503
    assert open_checkpoint(REPO, revision=revision).folder.name == COMMIT


@pytest.mark.parametrize(
    "words",
    [
        ["convert", REPO, "out"],
        ["convert", REPO, "out", "--dry-run"],
        ["export", REPO, "out"],
        ["generate", REPO, "--prompt", "Hi"],
        ["generate", REPO, "--prompt", "Hi", "--load-format", "dummy"],
        ["chat", REPO],
        ["plan", REPO],
        ["verify", REPO],
        ["finetune", REPO, "--data", __file__, "--output", "out"],
    ],
)
def test_every_command_passes_its_revision_on(hub, command, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    assert "at the revision v9 (HTTP 404)" in command(*words, "--revision", "v9")[0]


@pytest.mark.parametrize("revision", ["", "../up", "a b", 7])
def test_a_revision_that_is_no_name_is_refused(hub, revision):
    with pytest.raises(CheckpointError, match="revision must be the name of a branch"):
        open_checkpoint(REPO, revision=revision)
    assert hub.requests == 0


def test_a_revision_of_a_local_model_is_refused(source):
    for path, options in [(source, {}), (source / "config.json", {"load_format": "dummy"})]:
        with pytest.raises(CheckpointError, match="revision is for a Hub id"):
            minimax_jax.load(path, revision="main", **options)


def test_an_adapter_keeps_to_the_commit_that_it_was_trained_on(hub, later, tmp_path):
    adapted = with_new_adapter(open_checkpoint(REPO), REPO, rank=2, seed=0)
    tensors = read_all(adapted)
    factors = {name: tensors[name] for name in tensors if "lora" in name}
    save_tuned(adapted, identify(adapted), factors, {}, tmp_path / "adapter")
    hub.commit(later)
    assert_same_bits(read_all(open_checkpoint(tmp_path / "adapter")), tensors)
    hub.commits = {LATER: hub.folder}
    assert_same_bits(read_all(open_checkpoint(tmp_path / "adapter")), tensors)


@pytest.mark.parametrize("lost", [SHARD, "generation_config.json"])
def test_an_unreachable_hub_uses_the_cache_only_if_it_is_whole(hub, caplog, lost):
    folder = open_checkpoint(REPO).folder
    hub.outage = 503
    assert open_checkpoint(REPO).folder == folder
    assert "comes from the local cache" in caplog.text

    (folder / lost).unlink()
    with pytest.raises(CheckpointError, match="no whole copy"):
        open_checkpoint(REPO)


def test_a_bundled_draft_is_fetched_only_to_be_used_or_converted(hub, tmp_path):
    hub.commits[COMMIT] = tiny.write_checkpoint(tmp_path / "m3", "m3", num_hidden_layers=2)
    original = tiny_drafts.write_draft(tmp_path / "m3" / "dspark", "dspark")
    draft = inspect_draft("dspark", REPO, None, config := open_checkpoint(REPO).config)
    assert "dspark/model.safetensors" not in hub.downloads
    assert contents(convert_checkpoint(REPO, tmp_path / "converted") / "dspark") == contents(original)
    hub.outage = 503
    assert inspect_draft("dspark", REPO, None, config).stored == draft.stored


def test_a_draft_that_does_not_fit_is_refused_before_its_weights_are_fetched(hub, checkpoint, tmp_path):
    hub.commits[COMMIT], config = (
        tiny_drafts.write_draft(tmp_path / "draft", "eagle3"),
        {"method": "eagle3", "model": REPO},
    )
    with pytest.raises(CheckpointError, match="the target's is 256"):
        small_llm(checkpoint("m2-fp8"), speculative_config=config)
    assert "model.safetensors" not in hub.downloads
    small_llm(checkpoint("m2"), speculative_config=config)
    assert "model.safetensors" in hub.downloads
