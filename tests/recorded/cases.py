"""The commands whose output is recorded, and the data that they run on.

No picture is resized, because processors round that differently. The models are stored ones, so they never change.
"""

import shutil

import numpy as np
from PIL import Image

from tests.data.makers import write_tar, write_zip
from tests.helpers import FIXTURES
from tests.objectives.contrastive.makers import write_table

MODELS = {
    "format-1": ("ijepa", "vjepa", "contrastive", "slots", "prior", "text_model"),
    "format-1-783b843": ("parent", "adapt", "resnet", "classifier"),
}
TRAIN = (
    "train --output_dir out --max_steps 4 --save_steps 0 --eval_steps 0 --logging_steps 1 --num_threads 1 "
    "--per_device_train_batch_size 4 --disable_tqdm --data.knn_bank_size 40 --data.knn_query_size 20 --optim adamw"
)
SIZE = "--model.image_size 28 --objective.crop_scale 1 1"
VIT = f"{SIZE} --model.hidden_size 8 --model.num_hidden_layers 1 --model.num_attention_heads 1 --model.patch_size 7"
IJEPA, CLASSIFY = (f"{TRAIN} {VIT} --objective.name {name}" for name in ("ijepa", "classify"))
GENERATOR = "--objective.hidden_size 4 --objective.num_hidden_layers 1 --objective.sampling_steps 2"
CONTRASTIVE = f"{TRAIN} {VIT} --objective.name contrastive --objective.text_model text_model"

CASES = {
    # Each objective
    "lejepa": f"{TRAIN} {VIT} --data.train photos --model.whiten_features",
    "ijepa": f"{IJEPA} --data.train split",
    "vjepa": f"{TRAIN} {VIT} --objective.name vjepa --model.num_frames 4 --data.train clips",
    "classify": f"{CLASSIFY} --data.train split",
    "contrastive": f"{CONTRASTIVE} --data.train captions.csv",
    "contrastive_spans": f"{CONTRASTIVE} --data.train spans.csv --data.media video --model.num_frames 4 "
    "--data.group_column off",
    "slots": f"{TRAIN} {GENERATOR} {SIZE} --objective.name slots --model.init_from ijepa --objective.num_slots 2 "
    "--data.train photos",
    "prior": f"{TRAIN} {GENERATOR} --objective.name prior --objective.tokenizer slots --objective.head_layers 1 "
    "--objective.eval_samples 3 --data.train photos",
    "adapt": f"{TRAIN} {SIZE} --model.init_from parent --data.train split --objective.cache_gb 1",
    "distill": f"{TRAIN} {VIT} --objective.teacher parent --data.train split",
    "resnet": f"{TRAIN} {SIZE} --model.architecture resnet --model.hidden_size 8 --model.patch_size 4 "
    "--data.train photos",
    # Each kind of data
    "table": f"{CLASSIFY} --data.train labels.csv --data.holdout 0.3 --data.group_column patient",
    "tags": f"{CLASSIFY} --data.train labels.csv --data.label_column tags",
    "numbers": f"{CLASSIFY} --data.train labels.csv --data.label_column weight",
    "few_labels": f"{IJEPA} --data.train flat --data.eval few.csv",
    "mixture": f"{IJEPA} --data.train flat photos.zip --data.weights 1 3",
    "parquet": f"{IJEPA} --data.train tables",
    "stream": f"{IJEPA} --data.train shard.tar --data.streaming --data.shuffle_buffer 8",
    "masks": f"{IJEPA} --data.train scenes",
    # Each command
    "embed": "embed parent split --out out/features.csv",
    "embed_parquet": "embed adapt labels.csv --out out/features.parquet",
    "embed_dense": "embed resnet flat/[01].png --pooling dense --out out/features.safetensors",
    "embed_last4": "embed ijepa photos.zip --pooling last4 --out out/features.npy",
    "embed_windows": "embed vjepa clips/left --window_step 0.2 --out out/features.csv",
    "embed_text": "embed contrastive --text left right --out out/features.csv",
    "eval": "eval ijepa --train split --baselines parent --shots 3 --json out/scores.json",
    "eval_folds": "eval parent --train labels.csv --json out/scores.json",
    "eval_attentive": "eval parent --train split --probes attentive --json out/scores.json",
    "eval_segment": "eval parent --train scenes --image_size 28 --json out/scores.json",
    "eval_video": "eval vjepa --train clips --json out/scores.json",
    "eval_retrieval": "eval contrastive --test spans.csv --json out/scores.json",
    "predict": "predict parent flat --train few.csv --out out/labels.csv --save out/model --json out/scores.json",
    "predict_numbers": "predict parent flat --train labels.csv --data.label_column weight --out out/labels.csv",
    "predict_saved": "predict classifier split/test --out out/labels.csv",
    "search": "search parent photos --like flat/0.png flat/1.png --top 3 --out out/matches.csv",
    "search_duplicates": "search parent photos --min_similarity 0.9995 --top 1 --out out/pairs.csv",
    "anomalies": "anomalies parent split/test --good photos --good_label a --image_size 28 --out out/scores.csv "
    "--maps out/maps --json out/scores.json",
    "show": "show parent flat/0.png --out out/picture.png",
    "generate": "generate prior --per_class 2 --out out",
    "export_onnx": "export classifier out",
    "export_backbone": "export parent out --format backbone",
}


def write_inputs(root):
    for release, names in MODELS.items():
        for name in names:
            shutil.copytree(FIXTURES / release / name, root / name, ignore=shutil.ignore_patterns("recipe.yaml"))
    _write_pictures(root)
    _write_clips(root)
    return root


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def _write_pictures(root):
    """Noise with a bright square, whose colour is the class."""
    import datasets

    random, files, rows = np.random.default_rng(0), {}, []
    for number in range(42):
        label, (top, left) = "abc"[number % 3], random.integers(0, 14, 2)
        pixels, mask = random.integers(0, 128, (28, 28, 3)), np.zeros((28, 28))
        pixels[top : top + 14, left : left + 14, number % 3] += random.integers(40, 127)
        mask[top : top + 14, left : left + 14] = 1 + number % 3
        name = f"{label}/{number}.png"
        if number >= 30:
            _save(root / "split/test" / name, pixels)
            continue
        files[name] = _save(root / "photos" / name, pixels).read_bytes()
        _save(root / "split/train" / name, pixels)
        _save(root / f"flat/{number}.png", pixels)
        _save(root / f"scenes/images/{number}.png", pixels)
        _save(root / f"scenes/masks/{number}.png", mask)
        tags = ";".join(["dent", "rust"][: 1 + number % 2] + ["bent"] * (number % 3 == 0))
        rows.append([f"photos/{name}", label, number // 5, tags, round(float(pixels.mean()), 3)])
    write_table(root / "labels.csv", [["file", "label", "patient", "tags", "weight"], *rows])
    write_table(root / "few.csv", [["file", "label"], *([f"flat/{row}.png", "abc"[row % 3]] for row in range(18))])
    write_table(root / "captions.csv", [["file", "text"], *([row[0], f"a photo of {row[2]}"] for row in rows)])
    write_zip(root / "photos.zip", files)
    write_tar(root / "shard.tar", files)
    table = datasets.Dataset.from_dict(
        {"image": [{"bytes": each, "path": None} for each in files.values()], "label": [name[0] for name in files]}
    ).cast_column("image", datasets.Image())
    table.select(range(21)).to_parquet(root / "tables/train.parquet")
    table.select(range(21, 30)).to_parquet(root / "tables/test.parquet")


def _write_clips(root):
    """Folders of frames, which no codec can change."""
    random, rows = np.random.default_rng(1), [["video", "start", "end", "text"]]
    for number in range(12):
        way, speed = (("left", -2), ("right", 2))[number % 2]
        still = random.integers(0, 256, (8, 8, 3)).repeat(4, 0).repeat(4, 1)
        for frame in range(12):
            _save(root / f"clips/{way}/{number}/{frame}.png", np.roll(still, speed * frame, axis=1))
        rows += [[f"clips/{way}/{number}", start, start + 0.2, f"noise {number} moving {way}"] for start in (0, 0.2)]
    write_table(root / "spans.csv", rows)
