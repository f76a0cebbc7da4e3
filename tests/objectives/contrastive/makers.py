"""Tiny text models, and tables of captions."""

import csv
import string

import torch
import transformers

from tests.backbones.makers import IMAGES, scrambled

WORDS = ["a", "of", "video", "photo", "noise", "moving", "left", "right", "cat", "dog", "slowly"]
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_text_model(folder, kind="bert", **changes):
    """With no dropout, so that a batch gives one result however it is split."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.digits, *(f"##{n}" for n in range(10))]
    transformers.BertTokenizer(vocab={token: row for row, token in enumerate(tokens)}).save_pretrained(folder)
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokens), **SHAPE | plain | changes)
    torch.manual_seed(0)
    scrambled(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return folder


def save_clip(folder):
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase + string.digits)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={token: row for row, token in enumerate(tokens)}, merges=[])
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1, "pad_token_id": len(tokens) - 1}
    text = {**SHAPE, **ends, "vocab_size": len(tokens), "max_position_embeddings": 32}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=IMAGES, projection_dim=12)
    model = scrambled(transformers.CLIPModel(config))
    model.save_pretrained(folder)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(size=16, crop_size=16), tokenizer).save_pretrained(
        folder
    )
    return model


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def caption_rows(videos):
    """For the `videos` fixture: two spans of each."""
    rows = [["video_id", "start_second", "end_second", "text", "verb", "label"]]
    for file in sorted(videos.rglob("*.mp4")):
        way = file.parent.name
        for start in (0, 0.6):
            captions = [f"noise {file.stem} moving {way}", f"a video of noise moving {way}"]
            rows.append([file.with_suffix(""), start, start + 0.6, captions, way, way])
    return rows


def contrastive(text_model, more=None):
    return {"objective.name": "contrastive", "objective.text_model": text_model} | (more or {})
