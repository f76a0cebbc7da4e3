"""Pictures whose labels and masks can be learned from their colours."""

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def _save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels).clip(0, 255).astype(np.uint8)).save(path)


def write_parts(root, count=48):
    """A flat folder, and beside it a table with a class, tags and a number for each picture."""
    random, rows = np.random.default_rng(0), ["file,kind,tags,weight"]
    for number in range(count):
        has_tag = [number % 2, number // 2 % 2]
        blue = random.uniform(0, 200)
        _save(
            random.normal([40 + 150 * has_tag[0], 40 + 150 * has_tag[1], blue], 8, (16, 16, 3)),
            root / f"parts/{number}.png",
        )
        tags = ";".join(name for name, has in zip(("red", "green"), has_tag, strict=True) if has) or "[]"
        rows.append(f"parts/{number}.png,{('good', 'rusty')[has_tag[0]]},{tags},{1000 + blue / 10:.2f}")
    (root / "parts.csv").write_text("\n".join(rows))
    return root / "parts", root / "parts.csv"


def scene(seed, height=16, width=24):
    """A mask of three classes in blocks, and a picture with a colour for each."""
    random = np.random.default_rng(seed)
    mask = random.integers(0, 3, (height // 8, width // 8)).repeat(8, 0).repeat(8, 1)
    return random.normal(np.array(list(COLOURS.values()))[mask], 10), mask


def write_scenes(root, count=8):
    for number in range(2 * count):
        split, (pixels, mask) = ("train", "test")[number % 2], scene(number)
        _save(pixels, root / split / f"images/{number // 2}.png")
        _save(mask, root / split / f"masks/{number // 2}.png")
    return root


def write_tiles(root, good=20):
    """The MVTec layout, with the same names in every folder. A fault is a red square at the right edge."""
    random = np.random.default_rng(0)
    for folder, count in (("train/good", good), ("test/good", 6), ("test/spot", 6)):
        for number in range(count):
            pixels, mask = random.normal(120, 6, (16, 48, 3)), np.zeros((16, 48))
            if folder == "test/spot":
                pixels[4:12, 40:], mask[4:12, 40:] = COLOURS["red"], 255
                _save(mask, root / f"ground_truth/spot/{number:03}_mask.png")
            _save(pixels, root / folder / f"{number:03}.png")
    return root
