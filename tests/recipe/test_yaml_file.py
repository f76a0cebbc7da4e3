import pytest
import yaml

from hf_jepa import Recipe, UsageError
from hf_jepa.cli import main
from hf_jepa.recipe.reference_config import translate
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.data.makers import FILES, OTHERS, under, write_files

CLEAN = "max_steps: 1000\nlearning_rate: 0.001\nseed: 10\nbf16: true\n"
CLEAN += "data:\n  train: été\nobjective:\n  crop_scale: [0.5, 1]\n"
FORMS = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("1000", "1e3").encode(),
    "leading zero": CLEAN.replace("seed: 10", "seed: 010").encode(),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "markers and gaps": f"---\n\n{CLEAN}model:\n---\n".encode(),
    "yes": CLEAN.replace("true", "Yes").encode(),
    "curled quotes": CLEAN.replace("été", "\u201cété\u201d").encode(),
    "dotted keys": CLEAN.replace("data:\n  ", "data.").encode(),
}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 30}]\n" for n in range(30))


def recipe_of(content, folder):
    (path := folder / "recipe.yaml").write_bytes(content)
    return Recipe.from_layers(read_recipe_file(path))


@pytest.mark.parametrize("form", FORMS)
def test_a_recipe_reads_like_the_clean_one(form, tmp_path):
    assert recipe_of(FORMS[form], tmp_path).flat() == Recipe(**yaml.safe_load(CLEAN)).flat()


def test_text_stays_as_it_was_typed(tmp_path):
    recipe = recipe_of(b"output_dir: 2026-12-25\nrun_name: 1.10\ndata:\n  train: C:\\new\\photos\n", tmp_path)
    assert (recipe.output_dir, recipe.run_name, recipe.data.train) == ("2026-12-25", "1.10", ["C:\\new\\photos"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("# nothing\n", "holds no settings"),
        ("seed:1\n", "space after the colon"),
        ("data:\n  train: [a\n", "line 3: not valid YAML"),
        ('output_dir: "C:\\new"\n', "single quotes"),
        ('output_dir: "C:\\Users"\n', "single quotes"),
        ("learning_rate: 0,001\n", "learning_rate: input should be a valid number"),
        ("seed: !!python/object/apply:os.getpid []\n", "seed: input should be a valid integer"),
        ("#" * 100_000, "limit of 64 KiB"),
        ("seed: " + "[" * 30_000, "limit of 8 levels"),
        ("seed: &a [*a]\n", "aliases expand past"),
        (LAUGHS, "aliases expand past"),
    ],
    ids=lambda text: text[:20],
)
def test_a_recipe_that_cannot_be_understood_names_the_cause(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        recipe_of(text.encode(), tmp_path)


REFERENCE = """
data: {batch_size: 4, color_jitter_strength: 0.5, crop_scale: [0.3, 1.0], crop_size: 32, image_folder: pets/,
  num_workers: 0, pin_mem: true, root_path: ROOT, use_color_distortion: false, use_gaussian_blur: false,
  use_horizontal_flip: true}
logging: {folder: ROOT/out/, write_tag: jepa}
mask: {allow_overlap: false, aspect_ratio: [0.75, 1.5], enc_mask_scale: [0.85, 1.0], min_keep: 4, num_enc_masks: 1,
  num_pred_masks: 3, patch_size: 4, pred_mask_scale: [0.15, 0.2]}
meta: {copy_data: false, load_checkpoint: false, model_name: vit_tiny, pred_depth: 1, pred_emb_dim: 48,
  read_checkpoint: null, use_bfloat16: false}
optimization: {ema: [0.996, 1.0], epochs: 2, final_lr: 1.0e-06, final_weight_decay: 0.4, ipe_scale: 1.25, lr: 1e-3,
  start_lr: 0.0002, warmup: 1, weight_decay: 0.04}
"""


@pytest.mark.parametrize("torchwm", [False, True])
def test_a_reference_config_trains_as_it_is(torchwm, tmp_path, capsys):
    write_files(tmp_path / "pets", under("train", FILES) | under("val", OTHERS))
    config = yaml.safe_load(REFERENCE.replace("ROOT", str(tmp_path)))
    if torchwm:
        config["data"] |= {"dataset": "imagefolder", "val_split": 0.3, "download": False}
        config["logging"] |= {"enable_wandb": False}
    (tmp_path / "in.yaml").write_text(yaml.safe_dump(config))
    assert main(["train", "--config", str(tmp_path / "in.yaml"), "--model.num_hidden_layers", "1"]) == 0

    output = capsys.readouterr().out
    assert "optimization.lr -> learning_rate 1e-3" in output
    assert "data.pin_mem" in output.partition("ignored:")[2]
    expected = {
        "max_steps": 2 if torchwm else 3,
        "warmup_steps": 0.5,
        "start_learning_rate": 2e-4,
        "final_weight_decay": 0.4,
        "ema_momentum": 0.996,
        "ipe_scale": 1.25,
        "data.image_mean": [0.485, 0.456, 0.406],
        "model.hidden_size": 192,
        "model.patch_initializer_range": 0.02,
        "objective.masks": "reference",
        "objective.standardize_targets": False,
        "objective.num_targets": 3,
        "objective.predictor_num_attention_heads": 3,
        "objective.horizontal_flip": True,
        "objective.color_distortion": 0,
    }
    resolved = Recipe.from_layers(read_recipe_file(tmp_path / "out/recipe.yaml")).flat()
    assert {key: resolved[key] for key in expected} == expected


def test_our_own_keys_count_in_a_reference_config():
    assert translate({"optimization.lr": "1e-3", "data.train": "mine"}).settings["data.train"] == "mine"
