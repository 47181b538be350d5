"""`kernels="auto"` for a whole model, with the CPU passed off as a Hopper GPU and with planted kernels."""

import logging
import sys
import warnings

import jax
import pytest

from minimax_jax.distributed import Hosts
from minimax_jax.loading import prepare
from pallas_kernels import checking, dispatch
from tests import tiny
from tests.interpreter import needs_pallas
from tests.pallas_kernels import planted
from tests.support import greedy, random_prompts, small_llm, token_ids

pytestmark = [needs_pallas, pytest.mark.slow]

OPTIONS = {"dtype": "bfloat16", "max_model_len": 256, "max_num_batched_tokens": 32, "tensor_parallel_size": 2}
PROMPTS = random_prompts([5, 3, 8])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "attn_type_list": [1], "num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("auto"), "head128", **sizes)


@pytest.fixture(scope="module")
def start(folder, tmp_path_factory):
    """Starts an engine as a new process would, and gives it with its warnings and the checks that it ran."""
    home = tmp_path_factory.mktemp("home")

    def start(patch, fault):
        ran, child, site = [], checking._Child, tmp_path_factory.mktemp("site")
        (site / "sitecustomize.py").write_text(
            f"import sys\nfrom tests.pallas_kernels import planted\nsys.modules.update(planted.kernels({fault!r}))"
        )
        patch.setattr(sys, "path", [str(site), *sys.path])
        # This process must never reach the faulty kernel, and would fail the test if it did.
        for name, module in planted.kernels("raise").items():
            patch.setitem(sys.modules, name, module)
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.setattr(dispatch, "_device_obstacle", lambda kind: None)
        patch.setattr(dispatch, "_failures", {})
        patch.setattr(checking, "_driver_version", lambda: "580.1")
        patch.setattr(checking, "_Child", lambda checks, *rest: ran.extend(checks) or child(checks, *rest))
        dispatch._log_once.cache_clear()
        jax.clear_caches()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            llm = small_llm(folder, **OPTIONS)
            tokens = token_ids(llm.generate(PROMPTS, greedy(4)))
        return tokens, [str(each.message) for each in caught if each.category is RuntimeWarning], ran

    return start


@pytest.fixture(scope="module")
def first_checks(start):
    """The checks of a first start, with what had happened to the weights at each."""
    with pytest.MonkeyPatch.context() as patch:
        events, fill, run = [], prepare.load_weights, dispatch.run_checks
        patch.setattr(prepare, "load_weights", lambda *args, **options: events.append("load") or fill(*args, **options))
        patch.setattr(dispatch, "run_checks", lambda *args: events.append("check") or run(*args))
        return start(patch, "wrong")[2], events


@pytest.fixture(scope="module")
def expected(folder):
    return token_ids(small_llm(folder, kernels="xla", **OPTIONS).generate(PROMPTS, greedy(4)))


def test_every_step_is_checked_at_one_devices_shapes_before_the_weights_load(first_checks):
    checks, events = first_checks
    assert events == ["check", "load"]
    attention = {(*check.shapes, check.step) for check in checks if check.op.startswith("paged")}
    heads = 2, 1, "bfloat16", "bfloat16"
    assert attention == {("decode", *heads, (1, 1, 2)), ("decode", *heads, (4, 4, 2)), ("prefill", *heads, (32, 4, 2))}
    products = [check for check in checks if check.op.startswith("the product")]
    assert [check.step for check in products] == [(1,), (4,), (32,)]
    assert {check.shapes[-2].total_experts / check.shapes[-2].experts for check in products} == {2}


@pytest.mark.usefixtures("first_checks")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang", "did not finish in 5 s"),
        ("abort", "crashed their process (Abort"),
        ("raise", "no kernel image"),
        ("wrong", "disagree with XLA"),
        ("nan", "disagree with XLA"),
    ],
)
def test_a_faulty_kernel_costs_one_warning(start, expected, monkeypatch, caplog, fault, cause):
    caplog.set_level(logging.INFO, dispatch.logger.name)
    monkeypatch.setattr(checking, "SECONDS", 5 if fault == "hang" else checking.SECONDS)
    tokens, (warning,), ran = start(monkeypatch, fault)
    assert tokens == expected
    assert warning.startswith("paged decode falls back to XLA")
    assert cause in warning
    assert "paged prefill: Pallas" in caplog.text
    assert [(check.op, check.step) for check in ran] == [("paged decode", (4, 4, 2))], "the passes are remembered"


def test_a_failure_on_another_host_counts_here_too(start, expected, first_checks, monkeypatch, caplog):
    caplog.set_level(logging.INFO, dispatch.logger.name)
    group = next(check.group for check in first_checks[0] if check.op == "paged prefill")
    monkeypatch.setattr(Hosts, "gather", lambda self, own: [own, {group: "elsewhere"}] if own else [own])
    tokens, (warning,), _ = start(monkeypatch, "wrong")
    assert tokens == expected
    assert "paged prefill falls back to XLA on cpu: elsewhere" in warning
    assert "paged prefill: Pallas" not in caplog.text
