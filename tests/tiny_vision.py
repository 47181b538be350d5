"""A tiny M3 that can see, and its tower's equations in float64, sharing no code with the package."""

import base64
import io
import json

import numpy as np
from PIL import Image
from scipy.special import erf
from tokenizers import Tokenizer

from tests import numpy_model, tiny

IMAGE, VIDEO, START, END = TOKENS = ("]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>[")
IMAGE_ID, VIDEO_ID, START_ID, END_ID = range(260, 264)
SIZES = {"num_hidden_layers": 2, "moe_layer_freq": [0, 0]}
HIDDEN, HEADS, LAYERS, TOWER = 32, 2, 2, "vision_tower.vision_model."
TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ part.text }}", "{{ part.text if part.type == 'text' else ']<]' + part.type + '[>[' }}"
).replace("<|end|>", "{% for call in message.tool_calls or [] %}{{ call.function.name }}{% endfor %}<|end|>")


def add_tower(tensors):
    random = np.random.RandomState(1)
    shapes = {TOWER + "pre_layrnorm": (HIDDEN,)}
    for layer in (f"{TOWER}encoder.layers.{index}." for index in range(LAYERS)):
        shapes |= {f"{layer}self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in ("q", "k", "v", "out")}
        shapes |= {layer + "layer_norm1": (HIDDEN,), layer + "layer_norm2": (HIDDEN,)}
        shapes |= {layer + "mlp.fc1": (48, HIDDEN), layer + "mlp.fc2": (HIDDEN, 48)}
    for name, inputs in [("multi_modal_projector", HIDDEN), ("patch_merge_mlp", 256)]:
        shapes |= {f"{name}.linear_1": (64, inputs), f"{name}.linear_2": (64, 64)}
    for name, shape in shapes.items():
        weight = random.randn(*shape) * 1.5 / shape[1] ** 0.5 if shape[1:] else random.uniform(0.6, 1.4, shape)
        tensors |= {f"{name}.weight": np.float32(weight), f"{name}.bias": np.float32(random.randn(shape[0]) / 5)}
    tensors[TOWER + "embeddings.patch_embedding.weight"] = np.float32(random.randn(HIDDEN, 3, 2, 14, 14) / 34)


def write_checkpoint(folder):
    tiny.write_checkpoint(folder, "m3", edit=add_tower, **SIZES)
    config = json.loads((folder / "config.json").read_text())
    config |= {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID}
    config["vision_config"] = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_attention_heads": HEADS}
    config["vision_config"] |= {"num_hidden_layers": LAYERS, "vision_segment_max_frames": 2}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def picture(width=140, height=112, seed=0):
    """No rule of M3's resizes it at sizes like this one."""
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(contents):
    return "data:image/png;base64," + base64.b64encode(contents).decode()


def movie(frames, rate, format="matroska", codec="ffv1", pixels="bgr0", rotation=0):
    import av

    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, width=frames[0].width, height=frames[0].height, pix_fmt=pixels)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def patches(frames):
    """The values of each, and its time, row and column."""
    pixels = np.float64([np.asarray(frame) for frame in frames]) / 255
    pixels = (pixels - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]
    places = [
        (time, 2 * row + down, 2 * column + across)
        for time, row, column, down, across in np.ndindex(len(frames) // 2, *np.array(pixels.shape[1:3]) // 28, 2, 2)
    ]
    cut = [pixels[2 * t : 2 * t + 2, 14 * y : 14 * y + 14, 14 * x : 14 * x + 14] for t, y, x in places]
    return np.array([np.moveaxis(each, 3, 0).ravel() for each in cut]), np.array(places)


def embeddings(weights, frames):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def mlp(x, first, second):
        return linear((h := linear(x, first)) * (1 + erf(h / 2**0.5)) / 2, second)

    def rotate(x):
        turned = (x[..., :6] + 1j * x[..., 6:12]) * np.exp(1j * np.kron(places, [1, 0.01]))[:, None]
        return np.concatenate([turned.real, turned.imag, x[..., 12:]], -1)

    values, places = patches(frames)
    x = norm(
        values @ weights[TOWER + "embeddings.patch_embedding.weight"].reshape(HIDDEN, -1).T, TOWER + "pre_layrnorm"
    )
    for layer in (f"{TOWER}encoder.layers.{index}." for index in range(LAYERS)):
        h = norm(x, layer + "layer_norm1")
        q, k, v = (linear(h, f"{layer}self_attn.{name}_proj").reshape(len(x), HEADS, -1) for name in "qkv")
        shares = np.exp(np.einsum("qhd,khd->hqk", rotate(q), rotate(k)) / 4)
        attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(attended.reshape(x.shape), layer + "self_attn.out_proj")
        x = x + mlp(norm(x, layer + "layer_norm2"), layer + "mlp.fc1", layer + "mlp.fc2")
    x = mlp(x, "multi_modal_projector.linear_1", "multi_modal_projector.linear_2")
    return mlp(x.reshape(len(x) // 4, -1), "patch_merge_mlp.linear_1", "patch_merge_mlp.linear_2")


def logits(folder, tokens, *segments):
    """Each segment is a picture, or a list of frames."""
    config, weights = numpy_model.read(folder, add_tower)
    # That reader adds 1 to the text model's norms, and takes one of the tower's for such.
    weights[TOWER + "pre_layrnorm.weight"] -= 1
    rows = np.concatenate([embeddings(weights, each if isinstance(each, list) else [each] * 2) for each in segments])
    table, tokens = weights["model.embed_tokens.weight"], np.array(tokens)
    tokens[np.isin(tokens, (IMAGE_ID, VIDEO_ID))] = len(table) + np.arange(len(rows))
    return numpy_model.logits(config, weights | {"model.embed_tokens.weight": np.concatenate([table, rows])}, tokens)
