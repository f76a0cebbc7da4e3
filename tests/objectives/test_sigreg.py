import pytest
import torch
from torch import distributed, multiprocessing

from hf_jepa.objectives.lejepa.objective import GlobalBatchNorm, Projector
from hf_jepa.objectives.shared.sigreg import SigReg


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def statistic(rows, slices=64):
    return float(SigReg(rows.shape[1], slices)(rows[None]))


def test_the_quadrature():
    assert float(SigReg(1, 1).weights.sum()) == pytest.approx(2.499666, abs=1e-5)


@pytest.mark.parametrize("samples", [16, 256])
def test_normal_samples_score_about_one_however_many(samples):
    assert float(SigReg(64, 64)(torch.randn(60, samples, 64))) == pytest.approx(1.0525, abs=0.05)


def test_collapse_scores_high_but_has_no_gradient():
    zeros = torch.zeros(1, 50, 8, requires_grad=True)
    value = SigReg(8, 16)(zeros)
    value.backward()
    assert value.item() == pytest.approx(0.402048 * 50, rel=1e-5)
    assert not zeros.grad.any()


@pytest.mark.parametrize(("samples", "wanted"), [((-1, 1), 0.205659), ((0, 1, 2), 1.489793)])
def test_worked_examples_in_one_dimension(samples, wanted):
    assert statistic(torch.tensor(samples).float()[:, None]) == pytest.approx(wanted, abs=1e-5)


def test_a_wrong_scale_costs_in_proportion_to_the_batch():
    rows = 2 * torch.randn(4000, 16)
    assert statistic(rows) / 4000 == pytest.approx(0.2361, abs=0.005)
    assert statistic(rows.repeat(2, 1)) == pytest.approx(2 * statistic(rows), rel=1e-4)
    assert statistic(rows.flip(0)) == pytest.approx(statistic(rows), rel=1e-4)


def test_directions_follow_the_step_and_leave_the_global_generator_alone():
    sigreg, state = SigReg(8, 16), torch.get_rng_state()
    drawn = []
    for step in (3, 4, 3):
        sigreg.redraw(step)
        drawn.append(sigreg.directions.clone())
    assert torch.equal(drawn[0], drawn[2]) and not torch.equal(drawn[0], drawn[1])
    torch.testing.assert_close(drawn[0].norm(dim=0), torch.ones(16))
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_does_not_reach_it():
    sigreg, embeddings = SigReg(8, 16), torch.randn(2, 64, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(sigreg(embeddings), torch.autocast("cpu", enabled=False)(sigreg.forward)(embeddings))


def test_minimising_it_makes_free_vectors_standard_normal():
    sigreg, rows = SigReg(4, 32), (1 + 0.05 * torch.randn(256, 4)).requires_grad_()
    optimizer = torch.optim.Adam([rows], lr=0.05)
    for step in range(250):
        sigreg.redraw(step)
        optimizer.zero_grad()
        sigreg(rows[None]).backward()
        optimizer.step()
    assert rows.mean(0).abs().max() < 0.1
    assert (rows.T.cov() - torch.eye(4)).abs().max() < 0.15


def test_the_batch_norm_is_torch_s():
    rows = 3 + 2 * torch.randn(20, 6)
    torch.testing.assert_close(GlobalBatchNorm(6)(rows), torch.nn.BatchNorm1d(6)(rows))


def value_and_gradient(rows):
    torch.manual_seed(0)
    projector = Projector(6, 12, 4)
    value = SigReg(4, 16)(projector(rows)[None])
    value.backward()
    return torch.cat([value.detach()[None], *(weight.grad.flatten() for weight in projector.parameters())])


def on_one_of_two(rank, rows, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(value_and_gradient(rows.chunk(2)[rank]), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_give_one_process_s_value_and_gradient(tmp_path):
    rows = torch.randn(16, 6)
    multiprocessing.start_processes(on_one_of_two, (rows, tmp_path), nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert not torch.allclose(first, second)
    torch.testing.assert_close((first + second) / 2, value_and_gradient(rows))
