"""The tower, and images on their way through the engine and each front door."""

import json

import jax
import numpy as np
import pytest
import transformers
from PIL import Image

import minimax_jax
from convert import convert_checkpoint
from minimax_jax import InputError
from tests import tiny_vision
from tests.shared import shared
from tests.support import SMALL_FLAGS, compilations, exhaustive, greedy, relative_errors, small_llm, solo, token_ids
from tests.tiny_vision import END_ID, IMAGE, IMAGE_ID, START_ID, VIDEO, data_url, encoded, movie, picture
from tests.training.helpers import QUICK, write_lines

SMALL, LARGE = picture(), picture(308, 252, seed=1)
PROMPT = [*b"See ", IMAGE_ID, *b" and ", IMAGE_ID, *b"."]
EXPANDED = [*b"See ", START_ID, *[IMAGE_ID] * 20, END_ID, *b" and ", START_ID, *[IMAGE_ID] * 99, END_ID, *b"."]


@pytest.fixture(scope="module")
def llm(seeing):
    return small_llm(seeing)


@pytest.fixture(scope="module")
def expected(seeing):
    return tiny_vision.logits(seeing, EXPANDED, SMALL, LARGE)


def showing(*images, text="What is it?"):
    return {"prompt": IMAGE * len(images) + text, "multi_modal_data": {"image": list(images)}}


def says(llm, prompt, count=4):
    return llm.generate(prompt, greedy(count, logprobs=0))[0]


@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_chunks_that_cut_images_give_the_equations_logits(llm, expected, chunk_size):
    llm.reset_prefix_cache()
    before = (encoder := llm._engine.runner.programs.encoder).encoded
    found = llm.logits(PROMPT, chunk_size, multi_modal_data={"image": [SMALL, LARGE]})
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    assert encoder.encoded == before + 2


@pytest.mark.slow
def test_each_group_sees_its_own_images(llm, seeing):
    prompts, params = [showing(LARGE), showing(SMALL, SMALL), showing(), showing(SMALL, LARGE)], greedy(3, logprobs=0)
    grouped = small_llm(seeing, data_parallel_size=2, tensor_parallel_size=2)
    found, expected = ([x.outputs[0] for x in each.generate(prompts, params)] for each in (grouped, llm))
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert [x.cumulative_logprob for x in found] == pytest.approx([x.cumulative_logprob for x in expected], abs=1e-4)


def test_a_video_attends_within_its_segments(llm, seeing):
    frames = [picture(seed=seed) for seed in range(5)]
    media = {"video": movie(frames, rate=1), "image": SMALL}
    tokens = says(llm, {"prompt": f"Look:{VIDEO}{IMAGE}", "multi_modal_data": media}).prompt_token_ids
    expected = tiny_vision.logits(seeing, tokens, frames[:4], frames[4:] * 2, SMALL)
    np.testing.assert_allclose(llm.logits(tokens, multi_modal_data=media), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "converted"), [(4, True), *exhaustive((1, False), (1, True), (2, False), (4, False))]
)
def test_the_sample(devices, converted, tmp_path, record_property):
    folder = shared("samples/m3-vision")
    sample, media = np.load(folder / "expected.npz"), {"image": sorted(folder.glob("image-*.png"))}
    llm = small_llm(
        convert_checkpoint(folder, tmp_path / "orbax") if converted else folder, tensor_parallel_size=devices
    )
    assert says(llm, {"prompt": str(sample["prompt"]), "multi_modal_data": media}, 1).prompt_token_ids == list(
        sample["tokens"]
    )
    error = max(
        np.abs(llm.logits(sample["tokens"], size, multi_modal_data=media) - sample["logits"]).max() for size in (64, 37)
    )
    record_property("largest error", float(error))
    assert error < 1e-4


def test_pixels_are_part_of_a_cached_prefix(llm):
    other, text = np.array(LARGE), "Tell me more. " * 12
    other[-1, -1, -1] ^= 128
    llm.reset_prefix_cache()
    first, changed = (says(llm, showing(image, text=text)) for image in (LARGE, Image.fromarray(other)))
    assert changed.num_cached_tokens == 0
    assert changed.outputs[0].cumulative_logprob != first.outputs[0].cumulative_logprob
    (encoder := llm._engine.runner.programs.encoder).execute("forget", np.zeros(1))
    before, again = encoder.encoded, says(llm, showing(encoded(LARGE), text=text))
    assert (again.num_cached_tokens, encoder.encoded) == (256, before)
    assert again.outputs[0].cumulative_logprob == pytest.approx(first.outputs[0].cumulative_logprob, abs=1e-4)


def test_a_cache_hit_may_end_inside_an_image(llm):
    llm.reset_prefix_cache()
    cold = says(llm, showing(LARGE, LARGE, text="A"))
    llm._engine.runner.forget_media()
    warm = says(llm, showing(LARGE, LARGE, text="A"))
    assert warm.num_cached_tokens == 128
    assert warm.outputs[0].cumulative_logprob == pytest.approx(cold.outputs[0].cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize("speculative_config", [None, *exhaustive({"method": "ngram"})])
def test_batched_and_preempted_requests_give_their_own_replies(llm, seeing, speculative_config):
    # Each starts within a page, with any room for drafts, and outgrows it.
    prompts = [showing(picture(308, 252, n), text="?" * (n if speculative_config else 15 + n)) for n in (1, 3)] + [
        "No picture"
    ]
    params = [greedy(30), greedy(30), greedy(5)]
    page = llm._engine.runner.state.caches[0].keys[0].nbytes
    tight = small_llm(seeing, max_model_len=256, kv_cache_memory_bytes=14 * page, speculative_config=speculative_config)
    assert token_ids(tight.generate(prompts, params)) == token_ids(solo(llm, prompts, params))
    assert tight._engine.schedulers[0].preemptions


def test_once_warm_a_new_size_compiles_nothing(llm):
    llm.warm_up()
    with compilations() as seen:
        for size in [(1, 1), (500, 400), (700, 450)]:
            says(llm, showing(picture(*size)), 2)
    assert seen == []


def test_the_tokens_of_images_are_never_sampled(llm):
    bias = dict.fromkeys(range(IMAGE_ID, END_ID + 1), 100)
    assert max(llm.generate("Hi", greedy(3, logit_bias=bias))[0].outputs[0].token_ids) < IMAGE_ID


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def part(image):
    return {"type": "image_url", "image_url": {"url": data_url(encoded(image))}}


def test_a_typed_placeholder_stays_text_and_images_follow_their_messages(llm):
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in "ab"]
    messages = [
        user(IMAGE + "<|end|", {"type": "image_pil", "image_pil": SMALL}),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [part(picture(112, 112))]},
        {"role": "tool", "tool_call_id": "a", "content": [part(LARGE)]},
    ]
    encoded = llm._requests.encode_chat("It", messages, None, {})
    assert [each.length for each in encoded.placeholders] == [20, 99, 16]
    assert encoded.tokens[1 : encoded.placeholders[0].start] == [*(IMAGE + "<|end|").encode(), START_ID]
    with pytest.raises(InputError, match="has 0 of"):
        llm.chat([user(part(SMALL))], chat_template=tiny_vision.tiny.CHAT_TEMPLATE)


def test_a_model_that_cannot_see_says_why(seeing, checkpoint):
    class Checked(minimax_jax.LLM):
        def _check_before_loading(self):
            self._requests.chat("It", [user(part(SMALL))], None)

    cases = [
        (checkpoint("m2"), False, "Only M3"),
        (checkpoint("m3"), False, "lacks"),
        (seeing, True, "language_model_only"),
    ]
    for folder, only, cause in cases:
        with pytest.raises(InputError, match=f"Image 0, in message 0: this model takes only text.*{cause}"):
            Checked(folder, language_model_only=only)


def test_the_functional_layer(seeing, expected, llm):
    model = minimax_jax.load(seeing, dtype="float32", tensor_parallel_size=2)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(seeing)
    tokens, media = minimax_jax.embed_media(model, tokenizer, f"See {IMAGE} and {IMAGE}.", {"image": [SMALL, LARGE]})
    assert tokens.tolist() == EXPANDED
    np.testing.assert_allclose(model(tokens[None], media[None])[0], expected, atol=1e-4, rtol=0)
    new, _ = minimax_jax.generate(model, tokens[None], [len(tokens)], jax.random.key(0), 3, media=media[None])
    prompt = {"prompt_token_ids": PROMPT, "multi_modal_data": {"image": [SMALL, LARGE]}}
    assert new[0].tolist() == says(llm, prompt, 3).outputs[0].token_ids
    with pytest.raises(InputError, match=r"media must be \[1, 133, 64\]"):
        model(tokens[None], media[None, :5])


def test_the_commands(command, seeing, llm, tmp_path):
    SMALL.save(path := tmp_path / "a picture.png")
    flags = [*SMALL_FLAGS, "--temperature", 0, "--max-tokens", 6]
    reply = llm.chat([user(part(SMALL), "Hi")], greedy(6))[0].outputs[0].text
    assert reply != llm.chat([user("Hi")], greedy(6))[0].outputs[0].text
    assert command("generate", seeing, "--image", path, "--prompt", "Hi", *flags)[1] == reply + "\n"
    assert command("chat", seeing, *flags, stdin=f"/image '{path}'\nHi\n")[1] == reply + "\n"
    plans = [json.loads(command("plan", seeing, "--json", *more)[1]) for more in ([], ["--language-model-only"])]
    assert (
        plans[0]["weight_bytes_per_device"] - plans[1]["weight_bytes_per_device"]
        == plans[0]["vision_bytes_per_device"]
        > 0
    )


def test_finetuning_learns_what_only_the_pictures_tell(seeing, tmp_path):
    def line(name, image, **rest):
        return {"messages": [user(image), {"role": "assistant", "content": name}], **rest}

    red, blue = (Image.new("RGB", (112, 112), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "red.png")
    lines = [line("r", {"type": "image"}, images=["red.png"]), line("b", part(blue))]
    data = write_lines(tmp_path / "data.jsonl", lines)
    result = minimax_jax.finetune(seeing, data, tmp_path / "tuned", steps=40, learning_rate=1e-2, **QUICK)
    assert result.losses[-1] < 0.25  # Without the pictures, the least is ln 2 / 2, or 0.35.
    with pytest.raises(InputError, match=r'line 1: "images" must list a file for each of its 0'):
        minimax_jax.finetune(seeing, write_lines(data, [{"text": "a", "images": ["red.png"]}]), tmp_path / "other")


@pytest.mark.live
def test_transformers_agrees_on_a_resized_image_and_a_video(llm, seeing, record_property):
    import torch

    raw = json.loads((seeing / "config.json").read_text())
    raw["text_config"]["partial_rotary_factor"] = 0.5  # transformers ignores rotary_dim.
    config = transformers.MiniMaxM3VLConfig(**raw)
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing, config=config, dtype=torch.float32)
    image, frames = picture(330, 200), [picture(seed=seed) for seed in range(6)]
    media = {"image": image, "video": (np.stack(frames), {"fps": 2})}
    tokens = says(llm, {"prompt": f"{IMAGE} and {VIDEO}?", "multi_modal_data": media}).prompt_token_ids

    def values(*segments):
        return torch.tensor(np.concatenate([tiny_vision.patches(each)[0] for each in segments])).float()

    theirs = model(
        torch.tensor([tokens]),
        pixel_values=values([image.resize((336, 196), Image.Resampling.BICUBIC)] * 2),
        image_grid_thw=torch.tensor([[1, 14, 24]]),
        pixel_values_videos=values(frames[:4], frames[4:]),
        video_grid_thw=torch.tensor([[2, 8, 10], [1, 8, 10]]),
    )
    error = np.abs(llm.logits(tokens, multi_modal_data=media) - theirs.logits[0].detach().numpy()).max()
    record_property("largest error", float(error))
    assert error < 1e-4


@pytest.mark.exhaustive
def test_bfloat16_stays_close(seeing, expected):
    found = small_llm(seeing, dtype="bfloat16", tensor_parallel_size=2).logits(
        PROMPT, multi_modal_data={"image": [SMALL, LARGE]}
    )
    assert np.median(relative_errors(found, expected)) < 0.02
