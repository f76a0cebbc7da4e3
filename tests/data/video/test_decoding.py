import sys
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from hf_jepa import UsageError
from hf_jepa.data.formats import UnreadableImage
from hf_jepa.data.opening import open_data
from hf_jepa.data.table import Item
from hf_jepa.data.video.files import VideoFile
from hf_jepa.data.video.reading import ClipReader, FrameSampler
from tests.data.video.makers import numbered, numbers_in, read_clip, video_settings, write_video
from tests.helpers import run_python, tiny_flags

pytestmark = pytest.mark.filterwarnings("error:.*cut off")

FORMATS = [(suffix, None) for suffix in (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif")] + [(".avi", "libx264")]


def test_the_published_frames_at_stride_four():
    expected = [0, 4, 8, 12, 17, 21, 25, 29, 34, 38, 42, 46, 51, 55, 59, 63]
    assert FrameSampler(16, stride=4).indices(0, 300, 30, at=0) == expected


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_seeking_finds_the_very_frames(suffix, codec, tmp_path):
    path = write_video(tmp_path / f"clip{suffix}", numbered(64), codec=codec)
    for start in range(61):
        assert numbers_in(read_clip(path, 4, at=(start + 0.4) / 61)) == list(range(start, start + 4))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_late_clip_of_a_long_file_decodes_little(suffix, tmp_path, monkeypatch):
    path = write_video(tmp_path / f"clip{suffix}", numbered(1000), rate=Fraction(30000, 1001))
    decoded, decode = [], VideoFile._decoded
    monkeypatch.setattr(VideoFile, "_decoded", lambda self: (decoded.append(1) or each for each in decode(self)))
    assert numbers_in(read_clip(path, 4, at=1)) == [996, 997, 998, 999]
    assert numbers_in(read_clip(path, 3, frame_rate=0.09)) == [0, 333, 666]
    assert len(decoded) < 150


def test_a_rate_is_in_real_time(tmp_path):
    for rate in (12, 24):
        path = write_video(tmp_path / "clip.mp4", numbered(48), rate=rate)
        assert numbers_in(read_clip(path, 4, frame_rate=4)) == [rate // 4 * step for step in range(4)]
    assert numbers_in(read_clip(path, 4, frame_rate=48)) == [0, 0, 1, 1]


def test_a_short_clip_keeps_its_speed_and_repeats_its_last_frame(tmp_path):
    path = write_video(tmp_path / "clip.mp4", numbered(7))
    assert numbers_in(read_clip(path, 6, at=0.9, frame_stride=2)) == [0, 2, 4, 6, 6, 6]
    assert numbers_in(read_clip(write_video(tmp_path / "one.mp4", numbered(1)), 2)) == [0, 0]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_rate_shows_what_is_on_screen(suffix, tmp_path):
    times = [*range(0, 1000, 50), *range(2000, 3000, 50)]  # with a pause after frame 19
    path = write_video(tmp_path / f"clip{suffix}", numbered(40), rate=20, times=times)
    assert numbers_in(read_clip(path, 6, frame_rate=2)) == pytest.approx([0, 10, 19, 19, 20, 30], abs=1)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_a_tag_that_is_not_utf8_does_not_matter(suffix, tmp_path):
    path = write_video(tmp_path / f"clip{suffix}", numbered(4))
    clean = read_clip(path, 4)
    assert b"Lavf" in path.read_bytes()  # the tag that names the encoder
    path.write_bytes(path.read_bytes().replace(b"Lavf", "café".encode("cp1252")))
    assert torch.equal(read_clip(path, 4), clean)


def test_rotation_metadata_turns_the_frames_upright(tmp_path):
    frames = np.zeros((2, 16, 32, 3), np.uint8)
    frames[:, :8, :8] = 255
    for degrees in (90, 180, -90):
        clip = read_clip(write_video(tmp_path / "clip.mov", frames, rotation=degrees), 2)
        expected = np.array(Image.fromarray(frames[0]).rotate(degrees, expand=True))
        assert np.array_equal(clip[0].permute(1, 2, 0) > 127, expected > 127)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_display_matrix_that_mirrors(degrees, suffix, tmp_path):
    frames = np.zeros((2, 16, 32, 3), np.uint8)
    frames[:, :8, :8] = 255
    clip = read_clip(write_video(tmp_path / f"clip{suffix}", frames, rotation=degrees, mirrored=True), 2)
    expected = np.array(Image.fromarray(frames[0]).rotate(degrees, expand=True))[:, ::-1]
    assert np.array_equal(clip[0].permute(1, 2, 0) > 127, expected > 127)


def test_a_header_with_no_length_and_a_longer_sound_track(tmp_path):
    live = write_video(tmp_path / "live.webm", numbered(30), live="1")
    with_sound = write_video(tmp_path / "sound.mkv", numbered(30), sound_seconds=5)
    for path in (live, with_sound):
        assert numbers_in(read_clip(path, 2, at=1)) == [28, 29]


@pytest.mark.parametrize(("suffix", "options"), [(".mp4", {"movflags": "faststart"}), (".mkv", {}), (".avi", {})])
def test_a_damaged_tail_is_left_out_with_a_warning(suffix, options, tmp_path):
    frames = numbered(200)
    frames[:, :4] = np.random.default_rng(0).integers(0, 256, frames[:, :4].shape)
    path = write_video(tmp_path / f"clip{suffix}", frames, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert numbers_in(read_clip(path, 4)) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="clip is damaged or cut off"):
        first, second, *_ = numbers_in(read_clip(path, 8, at=1))
    assert 60 < first < 150 and second == first + 1
    with warnings.catch_warnings(action="ignore"):
        windows = ClipReader(video_settings(), 16, 8).windows(Item("clip", None, lambda: path), 1.0)
    assert windows[-1].span[1] == pytest.approx((first + 8) / 25)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"ffconcat version 1.0\nfile other.mp4\n", "known format"), (b"\0\0\0\x18ftypisom" * 9, "")],
)
def test_what_is_no_video_is_unreadable(content, reason, tmp_path):
    write_video(tmp_path / "other.mp4", numbered(4))
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(UnreadableImage, match=reason or None):
        read_clip(tmp_path / "clip.mp4", 2)


def test_frames_over_the_limit_are_refused(tmp_path):
    with pytest.raises(UnreadableImage, match="max_pixels"):
        read_clip(write_video(tmp_path / "clip.mp4", numbered(4)), 2, max_pixels=1000)


def test_frames_in_memory_and_stills():
    frames = numbered(6)
    channels_first = torch.from_numpy(frames).permute(0, 3, 1, 2)
    for stored in (frames, frames[..., :1], channels_first, channels_first / 255, list(map(Image.fromarray, frames))):
        assert numbers_in(read_clip(stored, 4, at=1)) == [2, 3, 4, 5]
    assert numbers_in(read_clip(Image.fromarray(frames[5]), 4)) == [5] * 4


def test_deep_frames_need_their_range():
    deep = numbered(2) * np.float32(16)
    with pytest.raises(UnreadableImage, match="intensity_window"):
        read_clip(deep, 2)
    assert read_clip(deep, 2, intensity_window=(0, 8160)).max() == 128


def test_segments_and_windows_cover_the_video():
    sampler = FrameSampler(4, rate=5)
    assert sampler.segments(90, 10, 3) == [(0, 30), (30, 30), (60, 30)]
    assert sampler.segments(12, 10, 3) == [(0, 8), (2, 8), (4, 8)]
    assert sampler.sliding(25, 10, 1.0) == [(0, 8), (10, 8), (17, 8)]
    assert sampler.sliding(5, 10, 1.0) == [(0, 5)]


def test_a_missing_decoder_is_named(tmp_path, monkeypatch):
    path = write_video(tmp_path / "clip.mp4", numbered(4))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match="pip install av"):
        read_clip(path, 2)


def test_images_train_without_the_decoder(photos, tmp_path):
    script = "import sys; sys.modules['av'] = None; from hf_jepa.cli import main; sys.exit(main(sys.argv[1:]))"
    done = run_python("-c", script, "train", *tiny_flags(photos, tmp_path))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mpegts", "libx264"),
        ("mpeg", "mpeg2video"),
        ("asf", "wmv2"),
        ("flv", "flv"),
        ("nut", "mpeg4"),
        ("h264", "libx264"),
    ],
)
@pytest.mark.parametrize("name", ["clip.mp4", "clip.recording"])
def test_any_container_plays_whatever_its_suffix(container, codec, name, tmp_path):
    write_video(tmp_path / name, numbered(400), codec=codec, container=container)
    data = open_data(video_settings(train=str(tmp_path), frame_stride=1))
    reader, item = ClipReader(data.settings, 16, 4), data.train.item(0)
    assert reader.extent(item) == (400, 25)
    found = np.array([numbers_in(reader.read(item, (at, 0))) for at in (0, 0.5, 0.999)])
    # An MPEG program stream stamps only some frames, so after a seek FFmpeg guesses the times of the others.
    assert abs(found - np.add.outer([0, 198, 396], range(4))).max() <= (2 if container == "mpeg" else 0)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(write_video(tmp_path / "other.avi", numbered(12)).parent)
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(UnreadableImage, match="not an image or video"):
        read_clip(tmp_path / "clip.mp4", 4)


def test_pixels_are_made_square(tmp_path):
    path = write_video(tmp_path / "wide.mp4", numbered(12)[:, :, ::2].copy(), pixel_aspect=Fraction(2))
    clip = read_clip(path, 12)
    assert clip.shape[-2:] == (16, 80) and numbers_in(clip) == list(range(12))
