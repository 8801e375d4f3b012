"""Merged kernels against torch's own operators: bit for bit on a GPU, and through a C++ compiler without one."""

import math
import random

import gpu_stand_in
import pytest
import torch
from torch.nn.functional import conv2d, hardshrink, max_pool2d

from pinprick.core.merging import kernel, merged, nvrtc
from pinprick.core.merging.program import Program
from pinprick.core.merging.tape import Call, Tape

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
AWKWARD = [0.0, -0.0, 0.5, 1.5, -2.5, 1.0, math.inf, -math.inf, math.nan]

FLOATS = {
    "sums": lambda a, b, c: [a + b, a - b, 0.3 - a, a.add(b, alpha=0.3), a.sub(b, alpha=3), -a, a + 0.1],
    "products": lambda a, b, c: [a * b, a / b, a * 0.3, a / 255, 3 / a, a * b + c, a**b],
    "powers": lambda a, b, c: [a**2, a**0.5, a**0.1, 0.9**a],
    "threes": lambda a, b, c: [a.addcmul(b, c), a.addcmul(b, c, value=0.3), a.addcdiv(b, c), a.addcdiv(b, c, value=3)],
    "blends": lambda a, b, c: [a.lerp(b, c), a.lerp(b, 0.1), a.lerp(b, 0.9)],
    "functions": lambda a, b, c: [a.sqrt(), a.exp(), a.expm1(), a.log(), a.cos(), a.abs(), a.sign()],
    "roundings": lambda a, b, c: [a.floor(), a.ceil(), a.round(), hardshrink(a, 0.5)],
    "orders": lambda a, b, c: [a > b, a != a, a == b],
    "bounds": lambda a, b, c: [a.clamp(b, c), a.clamp(min=0.5), a.clamp(max=math.inf), a.minimum(b), a.maximum(b)],
    "repairs": lambda a, b, c: [a.nan_to_num(), a.nan_to_num(1, 2, 3), a.nan_to_num(math.inf)],
    "layers": lambda a, b, c: [a.relu(), torch.ops.aten.threshold_backward(a, b, 0), a.half(), a.float()],
    "fills": lambda a, b, c: [torch.zeros_like(a), torch.ones_like(a), torch.full_like(a, -math.inf), a.clone()],
}
OTHERS = {
    "comparisons": lambda a, k, m: [a < 0.5, a <= k, a > k, a >= 1, a == k, a != a, k < 0.5, k == 2],
    "choices": lambda a, k, m: [torch.where(m, a, 0), torch.where(m, k, a), a.masked_fill(m, -math.inf), a * m],
    "logic": lambda a, k, m: [~m, m & (k > 0), m | (k > 0), m + m, ~k, k & 3, a.bool(), m.float(), m.long()],
    "integers": lambda a, k, m: [
        k + m,
        k * k,
        k % 3,
        k % -3,
        k // 3,
        k // -3,
        k / 3,
        k.clamp(1, 4),
        k * 2**40,
        k * 0.3,
    ],
}


@pytest.fixture(autouse=True)
def _compiler(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(nvrtc, "compiled", gpu_stand_in.compiled)


def program_for(function, *given):
    """Tape `function`, run the program on fresh copies, and hold its results and its changes to torch's."""
    theirs, ours = ([tensor.to(DEVICE, copy=True) for tensor in given] for _ in range(2))
    expected = function(*theirs)
    found = [torch.zeros_like(result) for result in expected]
    with Tape(DEVICE) as tape:
        for place, result in zip(found, function(*ours), strict=True):
            place.copy_(result)
    program = Program(tape)
    for tensor, start in zip([*ours, *found], [*given, *map(torch.ones_like, found)], strict=True):
        tensor.copy_(start)
    program()
    exact = {"rtol": 0, "atol": 0} if DEVICE.type == "cuda" else {}
    torch.testing.assert_close(found + ours, expected + theirs, equal_nan=True, **exact)
    return program


def calls(program):
    return [stage.operator.overloadpacket.__name__ for stage in program.stages if isinstance(stage, Call)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("family", FLOATS)
def test_a_formula_gives_what_torch_gives(family, dtype):
    if dtype == torch.float16 and (family in ("sums", "products") and DEVICE.type == "cpu"):
        pytest.skip("a CPU rounds plain numbers to half precision, which a GPU does not")
    usual = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    awkward = torch.cartesian_prod(*[torch.tensor(AWKWARD)] * 3)
    values = torch.cat([usual, awkward[awkward.isfinite().all(1)] if family == "blends" else awkward])
    unmerged = set(calls(program_for(FLOATS[family], *values.to(dtype).T.contiguous())))
    assert unmerged == ({"pow"} if (family, dtype) == ("powers", torch.float16) else set())


@pytest.mark.parametrize("family", OTHERS)
def test_formats_mix_as_in_torch(family):
    a, k, m = torch.cartesian_prod(torch.tensor(AWKWARD), torch.arange(-7.0, 8), torch.arange(2.0)).T.contiguous()
    assert calls(program_for(OTHERS[family], a, k.long(), m.bool())) == []


MOVES = [
    lambda a, b: a + b,
    lambda a, b: torch.where(a > b, a * 0.5, b),
    lambda a, b: a.mT - b,
    lambda a, b: a + torch.arange(16, device=DEVICE).view(4, 4).T,
    lambda a, b: a[:, :1] - b[:1],
    lambda a, b: a - b.amax((1, 2), keepdim=True),
    lambda a, b: a.permute(2, 0, 1).contiguous().add_(b),
    lambda a, b: a.flatten()[1::2].repeat(2).view(4, 4, 4),
    lambda a, b: a + (b > 0).sum(1, keepdim=True),
    lambda a, b: a.scatter(1, b.argmax(1, keepdim=True), 3.0),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(b.mT.clone()),
    lambda a, b: (a[1].neg_(), a)[1],
    lambda a, b: a.scatter_(0, b.argmin(0, keepdim=True), -1.0),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_views_and_changes_in_place(seed, monkeypatch):
    monkeypatch.setattr(kernel, "_WIDE_FROM", 64 + seed % 2)

    def function(*given):
        choose, values = random.Random(seed).choice, list(given)
        for _ in range(40):
            a, b = (choose(values[-6:] + values[:3]) for _ in range(2))
            values.append(choose(MOVES)(a, b).expand(4, 4, 4).contiguous())
        return values[-4:]

    assert program_for(function, *torch.randint(-9, 9, (3, 4, 4, 4), generator=torch.manual_seed(seed)).float()).stages


def test_older_memory_is_read_before_it_is_overwritten():
    def function(large, small):
        turned, corner = large.T + small, large[0] * 2
        large.copy_(turned)
        small.copy_(corner)
        return []

    assert calls(program_for(function, torch.arange(9.0).view(3, 3), torch.arange(3.0))) == []


def test_a_residual_layer_is_its_convolution_and_one_kernel():
    def layer(features, weight, bias):
        return [(conv2d(features, weight, bias, padding=1) + features).relu_()]

    given = [torch.randint(3, shape).float() for shape in [(2, 4, 5, 5), (4, 4, 3, 3), (4,)]]
    program = program_for(layer, *given)
    assert (calls(program), len(program.stages)) == (["convolution"], 2)


def with_gradient(layer):
    def function(given, *weights):
        given = given.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
        output, *others = layer(given, *weights)
        return [output.detach(), *others, *torch.autograd.grad(output, given, output.detach().nan_to_num() % 3)]

    return function


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("options", "merges"),
    [
        ({"kernel_size": 2}, True),
        ({"kernel_size": (3, 2), "stride": (3, 2), "ceil_mode": True}, True),
        ({"kernel_size": 3, "stride": 2, "padding": 1}, False),
        ({"kernel_size": 2, "padding": 1}, False),
        ({"kernel_size": 2, "dilation": 2}, False),
        ({"kernel_size": 3}, False),
    ],
)
def test_pooling_picks_what_torch_picks_even_among_equals(options, merges, dtype):
    given = torch.randint(-1, 3, (2, 5, 6, 8), generator=torch.manual_seed(0)).to(dtype)
    given[0, 0, 0, 1] = math.nan  # Not −∞: for a window of those, torch's own kernels disagree on the index.
    program = program_for(with_gradient(lambda x: max_pool2d(x, **options, return_indices=True)), given)
    assert (set(calls(program)) <= {"remainder"}) == merges


@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding", "rewritten"),
    [
        (3, (7, 7), (2, 2), (3, 3), True),
        (3, (4, 4), (4, 4), (0, 0), True),
        (1, (3, 5), (2, 3), (1, 2), True),
        (3, (5, 5), (5, 5), (0, 0), False),
        (3, (3, 3), (1, 1), (1, 1), False),
        (8, (3, 3), (2, 2), (1, 1), False),
    ],
)
def test_the_gradient_through_a_strided_first_layer_is_autograds(channels, size, stride, padding, rewritten):
    torch.manual_seed(0)
    given = [torch.randint(-2, 3, shape).float() for shape in [(2, channels, 12, 16), (6, channels, *size)]]
    program = program_for(with_gradient(lambda x, weight: [conv2d(x, weight, None, stride, padding)]), *given)
    assert ("convolution_backward" not in calls(program)) == rewritten


def test_work_that_the_tape_cannot_see_is_left_as_it_is():
    buffer = torch.ones(5, device=DEVICE)

    def hidden():
        with torch._C._DisableTorchDispatch():
            buffer.mul_(2)

    assert merged(hidden, [buffer], [torch.ones(5)]) is None
    assert merged(lambda: buffer.add_(torch.rand_like(buffer)), [buffer], [torch.ones(5)]) is not None


@pytest.mark.parametrize("family", [family for family in FLOATS if family != "powers"])
def test_nvrtc_accepts_the_source(family):
    pytest.importorskip("cuda.bindings.nvrtc")
    given = torch.ones(3, 8, dtype=torch.float16, device=DEVICE)
    with Tape(DEVICE) as tape:
        torch.stack(FLOATS[family](*given))
    sources = [stage.source for stage in Program(tape).stages if isinstance(stage, kernel.Kernel)]
    assert b"merged0" in nvrtc.binary(sources, (8, 0))
