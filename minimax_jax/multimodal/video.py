"""From a video's file, or its frames, to those frames that the model is shown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from minimax_jax.errors import InputError
from minimax_jax.multimodal.images import read_image, resize
from minimax_jax.multimodal.limits import MOST_SOURCE_PIXELS, Allowance
from minimax_jax.multimodal.settings import Settings

Frame = tuple[UInt8[np.ndarray, "1 height width 3"], float | None]
"""Its pixels, and its time in seconds if that is known."""

# FFmpeg also knows playlists, which would have it open the files and addresses that they name.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}
_OPTIONS |= {"max_pixels": str(MOST_SOURCE_PIXELS)}


def read_video(file: BinaryIO, settings: Settings, allowance: Allowance) -> list[Frame]:
    import av  # Late, since it takes a while and few requests have a video.

    try:
        with av.open(file, "r", options=_OPTIONS) as container:
            if not container.streams.video:
                raise InputError("it has no video track")
            return list(_sample(container, settings, allowance))
    except av.FFmpegError as error:
        raise InputError(
            f"it is damaged, or is not an MP4, MOV, WebM, MKV, AVI, TS or GIF video ({error.strerror})"
        ) from None


def _sample(container: Any, settings: Settings, allowance: Allowance) -> Iterator[Frame]:
    stream = container.streams.video[0]
    if (codec := stream.codec_context) is None or not codec.width * codec.height:
        raise InputError("its video track cannot be decoded")
    codec.options = {"max_pixels": _OPTIONS["max_pixels"], "err_detect": "explode"}
    allowance.expect((codec.width, codec.height), stream.frames)
    began, kept, size, packets = None, -np.inf, None, 0
    for packet in container.demux(stream):
        packets += packet.size > 0
        for frame in packet.decode():
            allowance.decode((frame.width, frame.height))
            if frame.time is None:
                raise InputError("its frames have no times")
            began = frame.time if began is None else began
            if (time := frame.time - began) - kept < 1 / settings.fps - 1e-4:
                continue
            # A phone stores its frames as the sensor lies, with the turn that shows them upright.
            shown = round(frame.width * (stream.sample_aspect_ratio or 1)) or 1, frame.height
            size = size or settings.resized(shown[::-1] if frame.rotation % 180 else shown)
            pixels, kept = allowance.hold(size), time
            pixels[0] = resize(frame.to_image().rotate(frame.rotation, expand=True), size)
            yield pixels, time
    if size is None or (packets < stream.frames and "mp4" in container.format.name):
        raise InputError("it is cut short" if size else "it has no frames")


def take_frames(given: Any, settings: Settings, allowance: Allowance) -> list[Frame]:
    """As vLLM takes them: all that are to be shown, alone or with a mapping of their `fps` and `frames_indices`."""
    frames, times = given, None
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        frames, times = given[0], _times(given[1], len(given[0]))
    taken = [read_image(as_image(frame), settings, allowance) for frame in frames]
    if len({frame.shape for frame in taken}) != 1:
        raise InputError("it must have frames, and all of one size")
    return [(pixels, times[at] if times else None) for at, pixels in enumerate(taken)]


def as_image(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if not (
        isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] in ((3,), (4,)) and given.size
    ):
        found = f"{given.dtype}{list(given.shape)}" if isinstance(given, np.ndarray) else type(given).__name__
        raise InputError(f"a picture must be a PIL image, a uint8 [height, width, 3] array or a file, not {found}")
    return Image.fromarray(given)


def _times(metadata: Mapping[str, Any], count: int) -> Sequence[float] | None:
    if metadata.get("fps") is None:
        return None
    indices = metadata.get("frames_indices")
    indices = range(count) if indices is None else indices
    if len(indices) != count or not metadata["fps"] > 0:
        raise InputError("its fps must be above 0, and its frames_indices must have an entry for each frame")
    return [float(index / metadata["fps"]) for index in indices]
