"""Synthetic videos, written and read with PyAV alone."""

from fractions import Fraction

import av
import numpy as np

RATE = Fraction(30000, 1001)


def colours(count=6, shape=(16, 24)):
    """[T, H, W, 3]: smooth colours, which change from frame to frame."""
    t, y, x = np.indices((count, *shape))
    return np.stack([200 - 3 * y + 0 * t, 40 + 2 * x + 25 * (t % 5), 150 - 20 * (t % 7)], -1).astype(np.uint8)


def write_video(path, frames, codec="libx264rgb", sound=None, stamps=None, rotation=0, **settings):
    """Without loss, by default. `sound` names the codec of a tone of 440 Hz; `stamps` count frames at `RATE`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE, {"crf": "0"} if "264" in codec else {})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24" if codec == "libx264rgb" else "yuv420p"
        for key, value in settings.items():
            setattr(stream.codec_context, key, value)
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            track = container.add_stream(sound, 48000, layout="mono")
            tone = 0.5 * np.sin(2 * np.pi * 440 / 48000 * np.arange(round(48000 * len(frames) / RATE), dtype="f4"))
            samples = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            container.mux(track.encode(samples) + track.encode())
        for stamp, pixels in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb48le" if pixels.itemsize == 2 else "rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """The frames as [T, H, W, 3], and their times."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]).astype(int), [f.time for f in frames]


def read_sound(path):
    """The codec, and the samples with the time of the first."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
        codec = container.streams.audio[0].codec_context.codec.canonical_name
    return codec, np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].time
