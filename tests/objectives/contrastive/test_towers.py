import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoProcessor

from hf_jepa import JepaDualEncoder, JepaVideoEncoderConfig, Recipe, embed, embed_text
from hf_jepa.backbones.settings import ModelSettings
from hf_jepa.models.dual_encoder import JepaDualEncoderConfig
from hf_jepa.models.slow_fast import MotionAdapter
from hf_jepa.objectives.contrastive import ContrastiveSettings
from tests.backbones.makers import IMAGES, scrambled, starting_from
from tests.helpers import train_tiny
from tests.objectives.contrastive.makers import SHAPE, contrastive, save_clip, save_text_model

TEXTS = ["a cat", "noise moving left"]
CAPTIONED_IMAGES = "sample:fashion-mnist"
FEW = {"data.knn_bank_size": 20, "data.knn_query_size": 20}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    return folder, save_clip(folder)


@pytest.mark.parametrize("is_video", [True, False])
def test_our_towers_give_clips_own_embeddings(clip, captioned_videos, tmp_path, is_video):
    folder, stock = clip
    settings = starting_from(
        folder, {"objective.name": "contrastive", **FEW} | {"model.num_frames": 4 if is_video else None}
    )
    run = train_tiny(captioned_videos if is_video else CAPTIONED_IMAGES, tmp_path, settings)
    ours, pixels = AutoModel.from_pretrained(run), torch.randn(2, 3, 16, 16)
    tokens = AutoProcessor.from_pretrained(run)(text=TEXTS, padding=True, return_tensors="pt")
    wanted = stock(
        **AutoProcessor.from_pretrained(folder)(text=TEXTS, padding=True, return_tensors="pt"),
        pixel_values=pixels,
        return_loss=True,
    )
    found = ours(**tokens, pixel_values=pixels[:, None] if is_video else pixels, return_loss=True)
    torch.testing.assert_close(dict(found), {key: wanted[key] for key in found}, atol=2e-5, rtol=1e-5)

    after_the_end = torch.cat([tokens["input_ids"], torch.tensor([[3], [4]])], dim=1)
    torch.testing.assert_close(ours.embed_text(after_the_end), found.text_embeds)
    if is_video:  # While the temporal table is zero
        frames = torch.randn(2, 4, 3, 16, 16)
        torch.testing.assert_close(ours.embed_pixels(frames), ours.embed_pixels(frames.flip(1)))


def test_the_published_start(clip, captioned_videos, tmp_path):
    folder, stock = clip
    settings = {"objective.new_projections": True, "objective.learn_temperature": False, "model.hidden_act": "gelu"}
    settings |= {
        "objective.name": "contrastive",
        "objective.projection_dim": 256,
        "max_steps": 1,
        "learning_rate": 1e-6,
    }
    ours = AutoModel.from_pretrained(train_tiny(captioned_videos, tmp_path, starting_from(folder, settings)))
    assert ours.logit_scale.exp().item() == pytest.approx(14.2857, abs=1e-4)
    assert ours.visual_projection.weight.std().item() == pytest.approx(16**-0.5, rel=0.05)
    assert ours.vision_model.layers[0].mlp.activation == "gelu"
    torch.testing.assert_close(ours.text_model.state_dict(), stock.text_model.state_dict(), atol=1e-5, rtol=0)


def test_other_objectives_start_from_clips_image_tower(clip, photos, tmp_path, capsys):
    folder, stock = clip
    ours, pixels = (
        AutoModel.from_pretrained(train_tiny(photos, tmp_path, starting_from(folder))),
        torch.randn(2, 3, 16, 16),
    )
    assert "left out: its text encoder" in capsys.readouterr().out
    torch.testing.assert_close(ours(pixels).class_token, stock.vision_model(pixels).pooler_output, atol=2e-5, rtol=0)
    assert embed(tmp_path, photos).features.shape == (20, 16)


def test_patch_dropout_halves_the_tokens():
    model = ModelSettings(image_size=224, patch_size=16, num_frames=4)
    assert [1 + ContrastiveSettings(patch_dropout=share).kept_cells(model) for share in (0, 0.5)] == [785, 393]


def slow_fast(architecture, own_ends=True):
    torch.manual_seed(0)
    kind = {"class_token": True, "clip_embeddings": True, "positions": "image"} if architecture == "clip" else {}
    vision = JepaVideoEncoderConfig(**IMAGES | {"num_hidden_layers": 3}, num_frames=4, tubelet_size=1, **kind)
    text = transformers.BertConfig(**SHAPE, vocab_size=10)
    shape = {"projection_dim": 8, "slow_frames": 2, "fast_pass_has_own_ends": own_ends}
    return JepaDualEncoder(JepaDualEncoderConfig(vision_config=vision, text_config=text, **shape))


def test_a_new_adapter_is_the_identity_and_a_trained_one_mixes_only_neighbours_in_time():
    tokens, adapter = torch.randn(1, 1 + 4 * 6, 16), slow_fast("clip").fast.adapters[0]
    assert torch.equal(adapter(tokens, (4, 2, 3)), tokens)
    assert adapter.through_time.weight.std() > 0.5

    adapter, nudged = scrambled(MotionAdapter(16)), tokens.clone()
    nudged[0, 1 + 6 + 2] += 1
    changed = (adapter(nudged, (4, 2, 3)) != adapter(tokens, (4, 2, 3))).any(dim=2)[0]
    assert changed.nonzero().flatten().tolist() == [1 + 2, 1 + 6 + 2, 1 + 12 + 2]
    assert torch.equal(adapter(tokens, (4, 2, 3))[0, 0], tokens[0, 0])


@pytest.mark.parametrize(("architecture", "adapters"), [("clip", 2), ("jepa", 3)])
def test_the_fast_pass_trains_every_adapter_and_no_shared_block(architecture, adapters):
    model, clips = slow_fast(architecture), torch.randn(2, 4, 3, 16, 16)
    model.activation_checkpointing_enable()
    (model._pooled(model.fast(model.vision_model, clips)) @ torch.randn(16)).sum().backward()
    assert [bool(adapter.up.weight.grad.any()) for adapter in model.fast.adapters] == [True] * adapters
    assert all(parameter.grad is None for parameter in model.vision_model.layers.parameters())
    model.embed_pixels(clips)[:, 0].sum().backward()
    assert all(parameter.grad.any() for parameter in model.vision_model.layers.parameters())


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({"freeze_vision": True}, {"visual_projection", "text_projection", "logit_scale"}),
        (
            {"freeze_vision": True, "slow_frames": 2},
            {
                "visual_projection",
                "text_projection",
                "logit_scale",
                "adapters",
                "fusion",
                "cls_token",
                "time_embeddings",
            },
        ),
    ],
)
def test_what_a_frozen_run_changes(clip, captioned_videos, tmp_path, settings, trained):
    settings = {f"objective.{key}": value for key, value in settings.items()} | {"objective.name": "contrastive"}
    before, after = (
        AutoModel.from_pretrained(
            train_tiny(captioned_videos, tmp_path / str(steps), starting_from(clip[0], settings | {"max_steps": steps}))
        ).state_dict()
        for steps in (0, 3)
    )
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {
        name.removeprefix("fast.").removeprefix("vision_model.embeddings.").split(".")[0] for name in changed
    } == trained


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "mpnet"])
def test_a_text_tower_is_its_models_mean_token(captioned_videos, tmp_path, kind):
    text_model = save_text_model(tmp_path / "text", kind, hidden_dropout_prob=0.5, pad_token_id=0)
    ours = AutoModel.from_pretrained(train_tiny(captioned_videos, tmp_path / "run", contrastive(text_model)))
    stock, tokenizer = AutoModel.from_pretrained(text_model), transformers.AutoTokenizer.from_pretrained(text_model)
    alone = [stock(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state[0].mean(0) for text in TEXTS]
    wanted = torch.nn.functional.normalize(ours.text_projection(torch.stack(alone)))
    torch.testing.assert_close(ours(**tokenizer(TEXTS, padding=True, return_tensors="pt")).text_embeds, wanted)
    assert embed_text(tmp_path / "run", "a cat " * 20).features.shape == (1, 16)


def test_a_prompt_needs_a_place_for_the_label():
    with pytest.raises(ValueError, match=r"objective.prompts: each prompt needs \{\}"):
        Recipe.from_layers({"objective.name": "contrastive", "objective.prompts": "a photo"})


@pytest.mark.parametrize(("asked", "stated"), [("mit", "mit"), ("unknown", "cc-by-nc-4.0")])
def test_the_text_models_terms_reach_the_card(asked, stated, captioned_videos, tmp_path, capsys):
    text_model = save_text_model(tmp_path / "text")
    (text_model / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    settings = contrastive(text_model, {"model.num_frames": 4, "hub_license": asked})
    run = train_tiny(captioned_videos, tmp_path / "run", settings)
    assert ("under the terms of cc-by-nc-4.0" in capsys.readouterr().out) == (asked == "mit")
    shutil.rmtree(text_model)
    train_tiny(captioned_videos, run, settings | {"resume_from_checkpoint": "auto", "max_steps": 6})
    card = ModelCard.load(run / "README.md")
    assert (card.data.license, card.data["inherited_licenses"]) == (stated, ["cc-by-nc-4.0"])
    assert "the terms of `cc-by-nc-4.0` with its text encoder" in card.text
