import math
from functools import partial

import pytest
import torch

import ncsn_fast
from ncsn_fast.backends import philox
from ncsn_fast.backends.choice import choose
from ncsn_fast.backends.interface import ChainState, Row
from tests.helpers import GPU_OR_CPU, tiny

BACKENDS = {"torch": torch.device("cpu"), "cpu": torch.device("cpu"), "triton": GPU_OR_CPU}


def signed(seed):
    return torch.tensor([seed], dtype=torch.uint64).view(torch.int64)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for Philox4x32-10
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, expected):
    words = philox.philox(tuple(torch.tensor(counter)), signed(key))
    assert [word.item() for word in words] == expected


def test_noise_is_normal_and_independent():
    size = 100_000
    draws = [
        philox.normal(signed(seed), torch.arange(3), draw, size)
        for seed in (0, 1)
        for draw in (1, 2)
    ]
    z = torch.cat(draws).double()
    cdf = torch.special.ndtr(z.flatten().sort().values)
    assert (cdf - torch.linspace(0, 1, z.numel())).abs().max() < 1.95 / math.sqrt(z.numel())
    assert z.pow(4).mean() == pytest.approx(3, abs=0.04)
    quarters = z.reshape(-1, size // 4)  # the four outputs of one counter
    for values in (quarters, quarters.square()):
        correlations = torch.corrcoef(values) - torch.eye(len(values))
        assert correlations.abs().max() < 4.5 / math.sqrt(size // 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("values", [1, 2, 7, 513, 3 * 33 * 31])
@pytest.mark.parametrize(("carry", "masked"), [(0.0, False), (0.7, True)])
def test_the_update_is_the_same_on_every_back_end(backend, values, carry, masked):
    device, seed, indices = (
        BACKENDS[backend],
        signed(2**63 + 12345),
        torch.tensor([0, 7, 2**40 + 1]),
    )
    x, output, known = torch.randn(3, 3, values)
    known[torch.rand(3, values) < 0.5] = math.nan
    z, last = (philox.normal(seed, indices, draw, values) for draw in (1001, 1000))
    expected = x + 0.25 * output + 1.5 * z + carry * last
    if masked:
        expected = torch.where(known.isnan(), expected, known + 3 * z)

    guarded = torch.nn.functional.pad(x.flatten(), (64, 64), value=7).to(device)
    row = torch.tensor(Row(0, 1001, 0.25, 1.5, carry, 3))
    rest = (tensor.to(device) for tensor in (row, seed, indices))
    state = ChainState(guarded[64:-64].view(3, values), *rest, known.to(device) if masked else None)
    choose(device, backend, "fp32").backend_class.langevin(state, output.to(device))
    torch.testing.assert_close(state.x.cpu(), expected, atol=2e-5, rtol=0)
    assert (torch.cat([guarded[:64], guarded[-64:]]) == 7).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("values", "adapts"), [(1, 0), (7, 1), (513, 0), (3 * 33 * 31, 1)])
def test_the_extended_update_is_the_same_on_every_back_end(backend, values, adapts):
    device, seed, indices = BACKENDS[backend], signed(5), torch.tensor([0, 7])
    (x, output), history = torch.randn(2, 2, values), torch.randn(2, 2, values)
    output[1] *= 3
    z, last = (philox.normal(seed, indices, draw, values) for draw in (9, 8))
    ratios = (z.norm(dim=1, keepdim=True) / output.norm(dim=1, keepdim=True)) ** adapts
    denoised = (x + 0.4 * output).clamp(-0.5, 1)
    expected = 0.75 * x + 0.25 * ratios**2 * output + 1.5 * ratios * z + 0.7 * last
    expected += 2 * denoised - history[:, 0] + 0.5 * history[:, 1]

    row = torch.tensor(Row(0, 9, 0.25, 1.5, 0.7, 0, 0.75, adapts, 0.4, -0.5, 1, 2, -1, 0.5))
    parts = [t.to(device, copy=True) for t in (x, row, seed, indices, history, torch.zeros(2))]
    state = ChainState(*parts[:4], None, *parts[4:])
    update = choose(device, backend, "fp32").backend_class.langevin
    update(state, output.to(device))
    close = partial(torch.testing.assert_close, atol=2e-5, rtol=0, check_device=False)
    close(state.x, expected)
    close(state.history, torch.cat([denoised[:, None], history[:, :1]], 1))
    close(state.ratios, ratios.flatten())
    state.row[2] = state.row[7] = 0  # no drift, so only the clamped image has a weight
    update(state, torch.full_like(state.x, math.inf))
    assert state.x.isnan().all()


def test_seeds_1_2_1():
    model = tiny()
    a, b, again = (ncsn_fast.sample(model, 3, seed=seed) for seed in (1, 2, 1))
    assert torch.equal(a, again)
    assert not torch.equal(a, b)


def test_no_seed_follows_torchs_generator():
    model = tiny()
    torch.manual_seed(5)
    a, b = ncsn_fast.sample(model, 2), ncsn_fast.sample(model, 2)
    torch.manual_seed(5)
    assert torch.equal(ncsn_fast.sample(model, 2), a)
    assert not torch.equal(a, b)


def test_image_k_depends_on_neither_n_nor_the_batch():
    draw = partial(ncsn_fast.sample, tiny(), seed=3, precision="fp32")
    seven = draw(7)
    torch.testing.assert_close(draw(7, batch_size=3), seven, atol=1e-4, rtol=0)
    torch.testing.assert_close(draw(2, first=4), seven[4:6], atol=1e-4, rtol=0)
