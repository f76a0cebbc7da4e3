import pytest
import torch

from hf_jepa.models.mixer import Arrangement
from hf_jepa.models.predictor import JepaPredictor, JepaPredictorConfig

SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.mark.parametrize("updates_context", [False, True])
def test_leaving_rows_out_gives_what_whole_layers_give(updates_context, tmp_path):
    torch.manual_seed(0)
    options = {"encoder_hidden_size": 8, "grid_size": 3, "initializer_range": 0.3, "updates_context": updates_context}
    JepaPredictor(JepaPredictorConfig(**SHAPE, **options)).save_pretrained(tmp_path)
    predictor = JepaPredictor.from_pretrained(tmp_path)
    context = torch.randn(1, 3, 8, requires_grad=True)
    kept, targets = torch.tensor([[0, 4, 5]]), torch.tensor([[[1, 2], [7, 8]]])

    def plainly(cells):
        known = predictor.input_projection(context) + predictor.position_embeddings[0, kept]
        tokens = torch.cat([known, predictor.mask_token + predictor.position_embeddings[0, cells]], dim=1)
        for layer in predictor.layers:
            tokens = layer(tokens, Arrangement()).tokens.clone()
            if not updates_context:
                tokens[:, :3] = known
        return predictor.output_projection(predictor.layernorm(tokens[:, 3:]))

    outputs = predictor(context, kept, targets), torch.stack([plainly(cells) for cells in targets.unbind(1)], dim=1)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), context) for output in outputs))
