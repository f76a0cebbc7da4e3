"""The commands and code in the README and the docs. Each page runs from top to bottom, on tiny data, for two steps."""

import re
import shlex
import shutil
import sys

import pytest
import torch

from hf_jepa import Recipe
from hf_jepa.cli.flags import given_settings
from hf_jepa.cli.parser import build_parser
from hf_jepa.evaluation.probes.verdict import TRENDS
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import train as run
from tests.backbones.makers import save_parent, save_timm
from tests.commands.test_convert import checkpoint
from tests.data.makers import write_files
from tests.data.video.makers import moving_noise, write_video
from tests.helpers import ROOT, TINY_PRIOR, TINY_SLOTS, run_command, run_script, train_tiny
from tests.labelled import write_parts, write_scenes, write_tiles
from tests.objectives.contrastive.makers import caption_rows, write_table
from tests.recipe.test_yaml_file import REFERENCE

PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```(bash|python|yaml)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
ONLY_PARSED = (  # They need a cluster, Inception's weights or a long time.
    *("--num_processes 4", "sbatch ", "--per_class 5000"),
    *("facebook/dinov2-small --train sample:", "python -m benchmarks."),
)
VERDICT_WORDS = (
    *TRENDS.values(),
    "No better than always naming one class",
    r"(above|below|level with|too few labels to tell it from) (raw pixels \(.*?\)|(?=the better))",
    r"raw pixels get \S+%",
)
OF_OTHER_RUNS = ("Whitened",)  # Two steps are too few for it.
SHORT = {"max_steps": 2, "per_device_train_batch_size": 4, "eval_steps": 0, "num_threads": 1}
SHORT |= {"data.knn_bank_size": 20, "data.knn_query_size": 10}
SMALL = {"slots": TINY_SLOTS, "prior": TINY_PRIOR}
# What a page takes for granted: the runs in these folders
GIVEN = {
    "answers": {"out": "finished_run"},
    "dense": {"out": "finished_run"},
    "deploying": {"out": "finished_run"},
    "features": {"out": "finished_run"},
    "video": {"video-model": "video_run"},
    "runs": {"stopped": "saved_at_500"},
    "text": {"runs/vjepa": "video_run"},
}


@pytest.fixture
def saved_at_500(photos, tmp_path):
    smallest = {"model.num_hidden_layers": 1, "model.image_size": 8, "per_device_train_batch_size": 1}
    return train_tiny(photos, tmp_path / "saved", smallest | {"max_steps": 500, "logging_steps": 500, "save_steps": 0})


@pytest.fixture(scope="session")
def files(photos, videos, text_model, tmp_path_factory):
    """Those that the pages name. Tiny folders stand in for the models on the Hub, under their ids."""
    root = tmp_path_factory.mktemp("named")
    links = {"recipes": ROOT / "recipes", "more-photos": photos, "videos": videos}
    links |= dict.fromkeys(("photo.jpg", "cat.jpg", "dog.jpg"), photos / "cat/0.png")
    links |= {"clip.mp4": videos / "left/0.mp4", "sentence-transformers/all-MiniLM-L6-v2": text_model}
    for name, target in links.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(target)
    shutil.copytree(photos, root / "photos")
    write_files(root / "photos", {"notes.md": b"", "bag/broken.jpg": b"?"})
    for name in ("clips.csv", "test.csv"):
        write_table(root / name, caption_rows(videos))
    save_parent(root / "facebook/dinov2-small", "dinov2")
    save_parent(root / "facebook/ijepa_vith14_1k", "ijepa")
    save_parent(root / "facebook/vjepa2-vitl-fpc64-256", "vjepa2")
    save_timm(root / "timm/resnet18.a1_in1k")
    for file in list(write_parts(root, 24)[0].iterdir()):
        file.rename(file.with_stem(f"part-{file.stem}"))
    (root / "parts.csv").unlink()
    (root / "labels.csv").write_text(
        "file,label\n" + "".join(f"part-{n}.png,{('good', 'crack')[n % 2]}\n" for n in range(12))
    )
    for number in range(40):
        write_video(root / f"clips/{number}.mp4", moving_noise(number, number % 2), rate=10)
    write_video(root / "match.mp4", moving_noise(0, count=30), rate=10)
    (root / "clip-labels.csv").write_text(
        "file,label\n" + "".join(f"{n}.mp4,{('play', 'fight')[n % 2]}\n" for n in range(40))
    )
    write_scenes(root / "scenes", 4)
    write_tiles(root / "tiles", 4)
    (root / "config.yaml").write_text(REFERENCE)
    torch.save(checkpoint(), root / "jepa-ep300.pth.tar")
    return root


@pytest.fixture
def short_runs(page, monkeypatch):
    train_since = run.train_since

    def shortened(started, recipe, *rest):
        given = recipe.flat(only_given=True)
        if "resume_from_checkpoint" not in given:  # The resumed runs have no steps left.
            is_deep = page in ("runs", "pretraining") and "model.size" in given
            shallow = {"model.num_hidden_layers": 1} if is_deep else {}
            recipe = Recipe.from_layers(given, SHORT, SMALL.get(recipe.objective.name, {}), shallow)
        return train_since(started, recipe, *rest)

    monkeypatch.setattr(run, "train_since", shortened)
    monkeypatch.setattr("hf_jepa.evaluation.probes.attentive.MIN_STEPS", 4)


def our_words(words):
    """What reaches `hf-jepa`, however it is started. None for another program."""
    if words[0] == "hf-jepa":
        is_tiny = words[1] == "convert" and words[2].endswith(".pth.tar")
        return [*words[1:], "--model.num_attention_heads", "2"] if is_tiny else words[1:]
    for place, word in enumerate(words):
        if word in ("hf_jepa", "recipes/pretrain.py", "recipes/slurm.sh"):
            return ["train"] * (word != "hf_jepa") + words[place + 1 :]
    return None


def check_without_running(words):
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif ours := our_words(words):
        arguments, unknown = build_parser().parse_known_args(ours)
        assert not unknown
        if ours[0] == "train":
            Recipe.from_layers(read_recipe_file(arguments.config), given_settings(arguments, []))
    else:
        module = ROOT / words[2].replace(".", "/")
        source = (module / "__main__.py" if module.is_dir() else module.with_suffix(".py")).read_text()
        assert all(f'"{flag}"' in source for flag in words if flag.startswith("--"))


def outline(text):
    """Text without what the data decides: numbers, what stands in brackets, licences and the words of a verdict."""
    text = re.sub(r" in \d+ groups", "", text)
    text = re.sub(rf"\(.*?\)|(left out: .*?; )?licence: \S+|{'|'.join(VERDICT_WORDS)}", "#", text)
    return " ".join(re.sub(r"-?\d[\d,.:]*(e-?\d+)?|-{2,}", "#", text).split())


def lines_not_printed(shown, printed):
    def is_printed(line):
        return re.search(".*".join(re.escape(part.strip()) for part in outline(line).split("...")), outline(printed))

    return [line for line in shown.splitlines() if not (is_printed(line) or line.strip().startswith(OF_OTHER_RUNS))]


def run_line(line):
    """Return what the line prints, or None if it is not run."""
    words = shlex.split(line, comments=True)
    if not words:
        return ""
    if words[0] == "make" or any(part in line for part in ONLY_PARSED):
        check_without_running(words)
    elif ours := our_words(words):
        done = run_command(*ours)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout
    else:
        assert words[0] == "python", line
        run_script(*words[1:])
    return None


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if BLOCK.search(text)])
def test_a_page_runs(page, files, hub, request, tmp_path, monkeypatch):
    folder = shutil.copytree(files, tmp_path / "here", symlinks=True)
    for name, fixture in GIVEN.get(page, {}).items():
        shutil.copytree(request.getfixturevalue(fixture), folder / name)
    (folder / "my.yaml").write_text(BLOCK.search(PAGES["runs"])[2])
    request.getfixturevalue("short_runs")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", None)  # Nothing may ask a question.

    missing = []
    for language, code, shown in BLOCK.findall(PAGES[page]):
        if language == "python":
            exec(code, {"__name__": "__main__"})
        if language == "bash":
            printed = [run_line(line) for line in code.replace("\\\n", " ").splitlines()]
            if None not in printed:
                missing += lines_not_printed(shown, "\n".join(printed))
    assert not missing, "\n".join(missing)
