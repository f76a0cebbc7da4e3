"""Samples a second on one core, from files to training batches."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

from benchmarks.speed.timing import Rates, alternate
from benchmarks.speed.workload import IMAGE_SIZE
from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.cache import CachedReader
from hf_jepa.data.formats import UnreadableFiles
from hf_jepa.data.loading import BatchLayout, TrainingData
from hf_jepa.data.opening import open_data
from hf_jepa.data.survey import survey
from hf_jepa.data.video.reading import reader_for
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.run import plan

FRAMES, STRIDE = 16, 4
VIEWS, GPU_BATCH = "Two LeJEPA views of 500x375 JPEGs", 256
CROP = transforms.RandomResizedCrop(IMAGE_SIZE, scale=(0.3, 1.0))
NORMALIZE = transforms.Normalize([0.5] * 3, [0.25] * 3)


def write_photos(folder: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """Parts of scikit-learn's two photographs, repeated side by side where they are too small."""
    folder.mkdir()
    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        photo = np.roll(photos[number % len(photos)], random.integers(50, size=2), axis=(0, 1))
        tiled = np.tile(photo, (size[1] // photo.shape[0] + 1, size[0] // photo.shape[1] + 1, 1))
        Image.fromarray(tiled[: size[1], : size[0]]).save(folder / f"{number}.jpg", quality=92)
    return folder


def write_videos(folder: Path) -> Path:
    """Ten seconds of H.264 at 340x256 each, as in the usual copy of Kinetics: a pan across a photograph."""
    folder.mkdir()
    for number, photo in enumerate(load_sample_images().images):
        with av.open(folder / f"{number}.mp4", "w") as file:
            stream = file.add_stream("libx264", rate=30, width=340, height=256)
            for shift in range(300):
                window = np.ascontiguousarray(photo[shift // 2 : shift // 2 + 256, shift : shift + 340])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(window)))
            file.mux(stream.encode())
    return folder


def pillow_batches(folder: Path, batch: int) -> Iterator[object]:
    prepare = transforms.Compose([CROP, transforms.ToTensor(), NORMALIZE])
    files = itertools.cycle(folder.iterdir())
    while True:
        yield torch.stack([prepare(Image.open(next(files)).convert("RGB")) for _ in range(batch)])


def pillow_views(folder: Path, batch: int) -> Iterator[object]:
    jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    prepare = transforms.Compose([CROP, jitter, transforms.RandomGrayscale(0.2), transforms.ToTensor(), NORMALIZE])
    files = itertools.cycle(folder.iterdir())
    while True:
        images = (Image.open(next(files)).convert("RGB") for _ in range(batch))
        yield torch.stack([prepare(image) for image in images for _ in range(2)])


def pyav_batches(folder: Path, batch: int) -> Iterator[object]:
    """Decodes up to the clip's last frame, converts only its frames, and crops them as floats."""
    files, random = itertools.cycle(folder.iterdir()), np.random.default_rng(0)

    def clip() -> torch.Tensor:
        with av.open(next(files)) as file:
            stream = file.streams.video[0]
            stream.codec_context.thread_count = 1
            first = int(random.integers(stream.frames - FRAMES * STRIDE))
            frames = itertools.islice(file.decode(stream), first, first + FRAMES * STRIDE, STRIDE)
            pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
        return NORMALIZE(CROP(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255))

    while True:
        yield torch.stack([clip() for _ in range(batch)])


def our_batches(folder: Path, batch: int, cache: Path | None = None, objective: str = "ijepa") -> Iterator[object]:
    """With their masks, and as bytes, since the device colours and normalises them."""
    clips = {"model.num_frames": FRAMES, "data.frame_stride": STRIDE}
    method = {"objective.name": objective, **(clips if objective == "vjepa" else {})}
    if objective == "ijepa":
        method["objective.two_views"] = False
    recipe = Recipe.from_layers({"data.train": folder, "model.image_size": IMAGE_SIZE}, method)
    settings, unreadable = recipe.data, UnreadableFiles(0)
    settings.expect(recipe.objective.media or "image", recipe.objective.title)
    data = open_data(settings)
    facts = RunFacts(Machine("cpu", "CPU", 1, 10**10), survey(data.train, data.size, settings, unreadable))
    recipe = plan.resolve(recipe, facts)
    reader = reader_for(recipe.data, IMAGE_SIZE, FRAMES)
    training = TrainingData(data.sampler, data.size, CachedReader.open(reader, cache) if cache else reader, unreadable)
    return training.batches(recipe.build(facts).objective.batch_builder(), BatchLayout(batch), seed=0)


def measure(rounds: int) -> dict[str, Rates]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)

        def photos(folder: Path, batch: int, batches: int) -> Rates:
            loaders = {
                "plain": pillow_batches(folder, batch),
                "hf_jepa": our_batches(folder, batch),
                "cached": our_batches(folder, batch, cache=root / "cache"),
            }
            return alternate(loaders, batches, batch, rounds)

        videos, small = write_videos(root / "videos"), write_photos(root / "small", 512)
        views = {"plain": pillow_views(small, GPU_BATCH), "hf_jepa": our_batches(small, GPU_BATCH, objective="lejepa")}
        return {
            VIEWS: alternate(views, 1, GPU_BATCH, rounds),
            "500x375 JPEGs": photos(small, 64, 8),
            "4000x3000 JPEGs": photos(write_photos(root / "large", 8, (4000, 3000)), 8, 1),
            "Clips of 16 frames": alternate(
                {"plain": pyav_batches(videos, 8), "hf_jepa": our_batches(videos, 8, objective="vjepa")}, 2, 8, rounds
            ),
        }
