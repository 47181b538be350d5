"""From files and URLs to pixels and tokens. No model runs here."""

import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from convert import open_checkpoint
from convert.config.dialects import parse_config
from minimax_jax import InputError
from minimax_jax.config.media import MediaOptions
from minimax_jax.errors import Busy, ContextLengthError
from minimax_jax.multimodal import limits, urls
from minimax_jax.multimodal.parts import listed_parts
from minimax_jax.multimodal.processor import Processor
from minimax_jax.multimodal.resizing import RULES
from minimax_jax.tokenizer import Tokenizer
from tests import tiny
from tests.support import run_python
from tests.tiny_vision import END_ID, IMAGE, IMAGE_ID, START_ID, VIDEO, data_url, encoded, movie, picture

CLEAN = picture()


@pytest.fixture(scope="module")
def processor(seeing):
    config, tokenizer = open_checkpoint(seeing).config, Tokenizer.find(seeing)

    def make(max_tokens=10**6, **options):
        return Processor(config, tokenizer, MediaOptions(**options), max_tokens), tokenizer

    return make


@pytest.fixture(scope="module")
def process(processor):
    def run(source, kind="image", settings=None, prompt=None, **options):
        made, tokenizer = processor(**options)
        prompt = prompt or {"image": IMAGE, "video": VIDEO}[kind]
        return made.process(prompt, listed_parts({kind: source}), tokenizer.encode, settings)

    return run


@pytest.fixture(scope="module")
def pixels(process):
    return lambda *given, **options: process(*given, **options)[1][0].segment.frames[0]


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        ((320, 256), (99, 99, 120)),
        ((400, 40), (14, 160, 360)),
        ((1920, 1080), (576, 2691, 2691)),
        ((3000, 2000), (551, 3456, 3456)),
    ],
)
def test_each_rule_gives_its_published_number_of_tokens(size, tokens):
    for turned in (size, size[::-1]):
        assert tuple(np.prod(RULES[rule](turned, 2016)) / 28**2 for rule in ("area", "m3", "m3.1")) == tokens


def test_halves_round_to_even_and_the_generation_picks_the_rule():
    assert RULES["m3"]((126, 154), 2016) == (112, 168)
    assert [parse_config(tiny.MODELS[name]).vision.resize_rule for name in ("m3-mxfp8", "m3-nvfp4")] == ["m3", "m3.1"]


@pytest.mark.parametrize(
    ("size", "settings", "resized"),
    [
        ((1, 1), {}, (112, 112)),
        ((200, 1), {}, (22400, 112)),
        ((4000, 20), {}, (2016, 28)),
        ((1400, 700), {"detail": "low"}, (672, 336)),
        ((1400, 700), {"detail": "low", "max_long_side_pixel": 280}, (280, 140)),
    ],
)
def test_tiny_thin_and_capped_pictures(pixels, size, settings, resized):
    found = pixels(Image.new("RGB", size, (9, 99, 199)), settings=settings)
    assert found.shape[1::-1] == resized
    assert (found == (9, 99, 199)).all()


def as_people_have_them():
    grey, hole = CLEAN.convert("L"), np.zeros((112, 140), bool)
    hole[20:50] = True
    palette, alpha = CLEAN.quantize(200), Image.fromarray(np.uint8(~hole * 255))
    indices = Image.fromarray(np.uint8(np.where(hole, 199, np.asarray(palette) % 199)), "P")
    indices.putpalette(palette.getpalette())

    def on_white(image):
        return np.where(hole[..., None], 255, image.convert("RGB"))

    (exif := Image.Exif())[0x0112] = 6
    turned, deep = CLEAN.rotate(90, expand=True), Image.fromarray(np.asarray(grey, np.uint16) * 257)
    yield "WebP", encoded(CLEAN, "WEBP", lossless=True), CLEAN
    yield "animated GIF", encoded(palette, "GIF", save_all=True, append_images=[grey]), palette.convert("RGB")
    yield "turned PNG", encoded(turned, exif=exif), CLEAN
    yield (
        "turned JPEG",
        (jpeg := encoded(turned, "JPEG", exif=exif)),
        Image.open(io.BytesIO(jpeg)).rotate(-90, expand=True),
    )
    yield "turned, as PIL opens it", Image.open(io.BytesIO(encoded(turned, exif=exif))), CLEAN
    yield "grey", encoded(grey), grey.convert("RGB")
    yield "16 bits", encoded(deep), grey.convert("RGB")
    yield "CMYK", encoded(Image.new("CMYK", (140, 112), (0, 255, 255, 0)), "JPEG", quality=100), [255, 0, 0]
    yield "RGBA", encoded(Image.merge("RGBA", (*CLEAN.split(), alpha))), on_white(CLEAN)
    yield "LA", encoded(Image.merge("LA", (grey, alpha))), on_white(grey)
    yield "tRNS", encoded(indices, transparency=199), on_white(indices)
    yield "an array", np.asarray(CLEAN), CLEAN
    yield "base64 in lines", "\r\n".join(data_url(encoded(CLEAN)).partition("AAAA")), CLEAN


@pytest.mark.parametrize(("source", "clean"), [pytest.param(*rest, id=name) for name, *rest in as_people_have_them()])
def test_a_picture_gives_what_a_clean_one_gives(pixels, source, clean):
    np.testing.assert_array_equal(pixels(source), np.broadcast_to(clean, (112, 140, 3)))


def claiming(width, height):
    png = bytearray(encoded(Image.new("L", (8, 8))))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (encoded(CLEAN)[:9000], {}, "Image 0: it is damaged"),
        (encoded(CLEAN, "JPEG")[:3000], {}, "damaged"),
        (encoded(CLEAN, "TIFF"), {}, "not a JPEG, PNG, WebP or GIF"),
        ("data:image/png;base64,@@", {}, "not valid base64"),
        (claiming(9000, 9000), {}, "more than 80,000,000 pixels"),
        (claiming(2010, 10), {}, "at most 200 times"),
        (claiming(8000, 8000), {"settings": {"max_long_side_pixel": 5600}}, "would become 5600 by 5600"),
        (claiming(2016, 2016), {"max_tokens": 500}, "more than the 500 tokens"),
        (CLEAN, {"settings": {"max_long_side_pixel": 100}}, "multiple of 28"),
        (CLEAN, {"settings": {"size": 100}}, "mm_processor_kwargs must be"),
        (CLEAN, {"prompt": "None"}, "has 0 of .* for 1 image"),
        (CLEAN, {"prompt": IMAGE + VIDEO}, "has 1 of .* for 0 video"),
        (CLEAN, {"prompt": [START_ID, IMAGE_ID, IMAGE_ID, END_ID]}, "do not match"),
        ([CLEAN] * 3, {"limit_mm_per_prompt": '{"image": 2}'}, "3 images, and limit_mm_per_prompt allows 2"),
        (np.zeros((9, 9, 3)), {}, r"not float64\[9, 9, 3\]"),
        ("absent.png", {}, "absent.png cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_named(process, source, options, message):
    with pytest.raises(InputError, match=message):
        process(source, **options)


BOMB = """
import io, resource, sys
from minimax_jax.multimodal import images, limits, settings
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26,) * 2)
images.read_image(io.BytesIO(bytes.fromhex(sys.argv[1])), settings.Settings("m3", 2016), limits.Allowance(10**6))
"""


def test_a_picture_that_claims_50000_by_50000_is_refused_under_a_memory_cap():
    assert "InputError: it has more than 80,000,000" in run_python("-c", BOMB, claiming(50_000, 50_000).hex()).stderr


def test_a_servers_pixels_are_limited_until_their_requests_are_gone(processor):
    made, tokenizer = processor()
    made.room = limits.SharedRoom(30_000)

    def take():
        return made.process(IMAGE, listed_parts({"image": CLEAN}), tokenizer.encode)

    held = take()
    with pytest.raises(Busy):
        take()
    del held
    assert take()


FRAMES = [picture(seed=seed) for seed in range(17)]


@pytest.mark.parametrize(
    ("fps", "kept", "times"), [(1, [0, 4, 8, 12, 16, 16], [0, 2, 4]), (0.9, [0, 5, 10, 15], [0, 2.5])]
)
def test_a_videos_frames_are_sampled_paired_and_timed(process, processor, fps, kept, times):
    tokens, placeholders = process(movie(FRAMES, rate=4), "video", {"fps": fps})
    segments = list(dict.fromkeys(each.segment for each in placeholders))
    np.testing.assert_array_equal(np.concatenate([each.frames for each in segments]), [FRAMES[at] for at in kept])
    assert [each.first for each in placeholders] == [0, 20, 0][: len(times)]
    pairs = (f"]<]{time:.1f} seconds[>[]<]start of image[>[{VIDEO * 20}]<]end of image[>[" for time in times)
    assert processor()[1].decode(tokens) == "".join(pairs)


def test_a_phones_video_is_shown_upright(pixels):
    lying = Image.new("RGB", (224, 112))
    lying.paste((255, 255, 255), (0, 0, 112, 112))
    shown = pixels(movie([lying] * 2, 1, "mp4", "mpeg4", "yuv420p", rotation=-90), "video")
    assert shown.shape == (224, 112, 3)
    assert shown[:100].min() > 240 > 15 > shown[124:].max()


def test_a_bad_video_is_named_and_a_playlist_opens_nothing(process, tmp_path, monkeypatch):
    (tmp_path / "secret.mkv").write_bytes(whole := movie(FRAMES, rate=4))
    monkeypatch.chdir(tmp_path)
    for source in (b"ffconcat version 1.0\nfile secret.mkv\n", b"", whole[:200], encoded(CLEAN)):
        with pytest.raises(InputError, match="Video 0: it"):
            process(source, "video")
    with pytest.raises(ContextLengthError):
        process(whole, "video", max_tokens=30)
    monkeypatch.setattr(limits, "MOST_DECODED_FRAMES", 12)
    with pytest.raises(InputError, match="at most 12 frames"):
        process(whole, "video")


@pytest.fixture
def site():
    """Two servers on loopback. The first redirects to the second."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.server.server_port, self.path))
            moved = {"/near": "/picture", "/far": f"http://{hosts[1]}/picture", "/loop": "/loop"}
            moved["/file"] = "file:///absent"
            self.send_response(302 if self.path in moved else 404 if self.path == "/absent" else 200)
            self.send_header("Location", moved.get(self.path, ""))
            self.end_headers()
            while self.path == "/slow" and not done.wait(0.05):
                self.wfile.write(b"x")
            self.wfile.write(encoded(CLEAN))

        def log_message(self, *_):
            pass

    asked, done = [], threading.Event()
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    hosts = [f"127.0.0.1:{server.server_port}" for server in servers]
    for server in servers:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield hosts[0], asked
    done.set()
    for server in servers:
        server.shutdown()
        server.server_close()


def test_only_an_allowed_host_is_fetched_from_within_limits(pixels, site, monkeypatch):
    host, asked = site
    with pytest.raises(InputError, match="allowed_media_domains does not name"):
        pixels(f"http://{host}/picture")
    assert asked == []
    allowed = {"allowed_media_domains": [host]}
    np.testing.assert_array_equal(pixels(f"http://{host}/near", **allowed), CLEAN)
    for path, message in {
        "far": "does not name",
        "file": "does not name",
        "loop": "redirects",
        "absent": "404",
    }.items():
        with pytest.raises(InputError, match=message):
            pixels(f"http://{host}/{path}", **allowed)
    assert len({port for port, _ in asked}) == 1
    monkeypatch.setitem(urls.MOST_BYTES, "image", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
        pixels(f"http://{host}/picture", **allowed)
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.3)
    with pytest.raises(InputError, match="took too long"):
        pixels(f"http://{host}/slow", **allowed)


def test_only_files_in_the_allowed_folder_are_opened(pixels, tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    for path in (folder / "a b.png", tmp_path / "allowed-not.png"):
        CLEAN.save(path)
    (folder / "link.png").symlink_to(tmp_path / "allowed-not.png")
    np.testing.assert_array_equal(pixels((folder / "a b.png").as_uri(), allowed_local_media_path=folder), CLEAN)
    refused = [
        (folder / "a b.png", None),
        *((folder / name, folder) for name in ("link.png", "../allowed-not.png", "../absent")),
    ]
    for path, allowed in refused:
        with pytest.raises(InputError, match="not in a folder that allowed_local_media_path names"):
            pixels(path.as_uri(), allowed_local_media_path=allowed)
