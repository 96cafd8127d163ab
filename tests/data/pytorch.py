"""Writes pytorch.safetensors: what PyTorch computes, in float64, for the cases of tests/suite/pytorch.rs."""

import pathlib

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
saved = {}


def keep(name, tensor):
    saved[name] = (tensor.float() if tensor.is_floating_point() else tensor).detach().contiguous().clone()


def r(*shape):
    return (torch.randn(shape) * 1.5).float().double()


def below(limit, *shape):
    return torch.randint(0, limit, shape)


def case(name, inputs, function, layer=None, names=None):
    """`inputs` takes 0 or 1, for two sets of sizes. The loss weighs each element of the result by a cosine."""
    parameters = dict(layer.named_parameters()) if layer else {}
    for old, new in (names or {}).items():
        parameters = {key.replace(old, new): value for key, value in parameters.items()}
    for key, value in parameters.items():
        value.data = r(*value.shape) / 4
        keep(f"{name}/parameter/{key}", value)
    for size in (0, 1):
        given = [x.requires_grad_(x.is_floating_point()) for x in inputs(size)]
        result = function(*given)
        wanted = {f"{at}": x for at, x in enumerate(given) if x.requires_grad} | parameters
        loss = (result.flatten() * torch.arange(result.numel()).cos()).sum()
        gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
        keep(f"{name}/{size}/result", result)
        for at, x in enumerate(given):
            keep(f"{name}/{size}/input/{at}", x)
        for key, gradient in zip(wanted, gradients):
            keep(f"{name}/{size}/gradient/{key}", gradient)


def layer_case(name, inputs, layer, function=None, names=None):
    case(name, inputs, lambda *xs: function(layer, *xs) if function else layer(*xs), layer, names)


def flat(*tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def assigned(x, value):
    x = x.clone()
    x[1, 1:-1] = value[1:-1]
    x[:, :, -1] = 7
    return x


def rotary(x, interleaved):
    half = x.shape[-1] // 2
    angles = (torch.arange(x.shape[-2])[:, None] + 3) * 100.0 ** (-torch.arange(half) / half)
    pairs = torch.complex(x[..., ::2], x[..., 1::2]) if interleaved else torch.complex(x[..., :half], x[..., half:])
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)


def packed(layer, x, lengths, *state):
    sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, last = layer(sequences, state if len(state) > 1 else state[0])
    outputs, _ = nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, total_length=x.shape[1])
    return flat(outputs, *(last if len(state) > 1 else [last]))


cube = lambda s: [r(2 + s, 5 - s, 4 + 3 * s)]
images = lambda s: [r(2 - s, 4, 5 + s, 4 + 3 * s)]
plane = lambda s: [r(1, 2, 5 + s, 4 + 3 * s)]
signals = lambda s: [r(2 + s, 4, 7 + 3 * s)]
pair = lambda s: [r(3 + s, 4), r(3 + s, 4)]

case("sort", cube, lambda x: flat(*x.sort(1), *x.round().sort(dim=2, descending=True, stable=True)))
case("topk", cube, lambda x: flat(*x.topk(3, 1)))
case("cumsum", cube, lambda x: flat(x.cumsum(1), (x > 0).cumsum(-1)))
case("arrange", cube, lambda x: flat(x.flip(0, 2), x.roll(-7, 1), x.tile(2, 1), x.repeat_interleave(2, 0)))
case("triangles", cube, lambda x: flat(x.tril(-1), x.triu(2)))
case("one_hot", lambda s: [r(5), below(5, 2, 3 + s)], lambda x, labels: F.one_hot(labels, 5) * x)
case("subscripts", lambda s: cube(s) + [r(5 - s, 1)], lambda x, value: flat(x[-1, 1:, :3], assigned(x, value)))
case("scatter", lambda s: [r(4, 5 + s), torch.rand(3, 5 + s).argsort(1)[:, :3], r(3, 4)], lambda x, i, u: x.scatter(1, i, u[:, :3]))
case("pad", plane, lambda x: flat(*(F.pad(x, (0, 3, 2, 1), mode) for mode in ("reflect", "replicate", "circular"))))
case("einsum", lambda s: [r(2, 3 + s, 4), r(4, 4), r(1, 4, 2 + s)], lambda a, b, c: flat(
    torch.einsum("bij,jk,bkl->lbi", a, b, c), torch.einsum("...j,jj", a, b), torch.einsum("ii", b), torch.einsum("aij,kl->li", a, b)))
for name, settings in {
    "nearest": dict(mode="nearest"), "linear": dict(mode="bilinear"), "cubic": dict(mode="bicubic"),
    "linear_aligned": dict(mode="bilinear", align_corners=True), "cubic_aligned": dict(mode="bicubic", align_corners=True),
}.items():
    case(name, plane, lambda x: F.interpolate(x, (3, 9), **settings))
case("adaptive", plane, lambda x: flat(*(pool(x, size) for size in ((3, 5), 1) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d))))
case("pool1d", signals, lambda x: flat(F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 2)))
case("activations", lambda s: [r(6, 4 + 2 * s) * 2], lambda x: flat(
    F.logsigmoid(x), F.softsign(x), F.mish(x), F.elu(x, 0.5), F.selu(x), F.relu6(x), F.hardsigmoid(x), F.hardswish(x), F.glu(x)))
case("rotary", lambda s: [r(2, 3 + s, 6)], lambda x: flat(rotary(x, False), rotary(x, True)))
case("differences", pair, lambda x, y: flat(
    F.l1_loss(x, y), F.mse_loss(x, y, reduction="sum"), F.smooth_l1_loss(x, y, beta=1.5, reduction="none"),
    F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean")))
case("bce", lambda s: pair(s) + [below(5, 4)], lambda x, y, w: F.binary_cross_entropy_with_logits(
    x * 20, y.sigmoid(), weight=w + 1.0, pos_weight=w * 0.5))
case("cross_entropy", lambda s: [r(6 + s, 4), (torch.arange(6 + s) * 3) % 4, below(5, 4) + 1], lambda x, labels, w: flat(
    F.cross_entropy(x, labels, w.double(), ignore_index=2, label_smoothing=0.2),
    F.cross_entropy(x, labels, ignore_index=3, reduction="none"),
    F.cross_entropy(x, F.one_hot(labels, 4) * 0.8 + 0.05, w.double(), label_smoothing=0.1)))

norm = {"weight": "gamma", "bias": "beta"}
layer_case("Conv1d", signals, nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2))
layer_case("Conv1dTranspose", signals, nn.ConvTranspose1d(4, 2, 3, stride=2, padding=1, output_padding=1))
layer_case("Conv2dTranspose", images, nn.ConvTranspose2d(4, 2, (3, 2), (2, 3), (3, 1), (0, 2), groups=2, dilation=(1, 2)))
layer_case("Conv2dTranspose_same", plane, nn.ConvTranspose2d(2, 1, 3, 2, bias=False), lambda layer, x: layer(x)[..., :-1, :-1])
layer_case("GroupNorm", images, nn.GroupNorm(2, 4), names=norm)
layer_case("InstanceNorm", signals, nn.InstanceNorm1d(4, affine=True), names=norm)
layer_case("RMSNorm", lambda s: [r(2 + s, 5)], nn.RMSNorm(5, 1e-6), names=norm)
layer_case("PReLU", signals, nn.PReLU(4), names={"weight": "w"})
sequences = lambda count: lambda s: [r(2 + s, 3 + s, 3), below(3 + s, 2 + s) + 1] + [r(4, 2 + s, 2) for _ in range(count)]
deep = dict(num_layers=2, bidirectional=True, batch_first=True)
layer_case("LSTM", sequences(2), nn.LSTM(3, 2, **deep), packed)
layer_case("GRU", sequences(1), nn.GRU(3, 2, **deep), packed)
layer_case("RNN", lambda s: [r(2, 3 + s, 3)], nn.RNN(3, 4, bias=False, batch_first=True), lambda layer, x: layer(x)[0])
block = {"linear": "dense"} | {f"norm{n}.{old}": f"norm{n}.{new}" for n in (1, 2, 3) for old, new in norm.items()}
layer_case("TransformerEncoderLayer", lambda s: [r(2, 3 + s, 4)], nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), names=block)
layer_case(
    "TransformerDecoderLayer", lambda s: [r(2, 3 + s, 4), r(2, 5 - 3 * s, 4)],
    nn.TransformerDecoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True),
    lambda layer, x, memory: layer(x, memory, nn.Transformer.generate_square_subsequent_mask(x.shape[1])), block)

# Each optimizer takes five steps on sum((a * b - 1)^2), with its gradients clipped.
start = r(2, 3)
keep("optim/start", start)
for name, make in {
    "AdamW": lambda a, b: torch.optim.AdamW([{"params": [a]}, {"params": [b], "lr": 0.05, "weight_decay": 0.3}], 0.1, eps=0.01),
    "Adagrad": lambda a, b: torch.optim.Adagrad([a, b], 0.1, weight_decay=0.1, initial_accumulator_value=0.1, eps=0),
}.items():
    a, b = (row.clone().requires_grad_() for row in start)
    optimizer = make(a, b)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for _ in range(5):
        optimizer.zero_grad()
        (a * b - 1).square().sum().backward()
        nn.utils.clip_grad_norm_([a, b], 3.0)
        optimizer.step()
        schedule.step()
    keep(f"optim/{name}", torch.stack([a, b]))


def written(x, rows, columns, values):
    y, z = x.clone(), x.clone()
    y[rows, :, columns] = values[0, 0]
    z[x[:, :, 0] > 0] = values[1, 0]
    return flat(y, z, x.masked_fill(x > 1, 7), x.index_put((rows,), values[0, 0, 0], accumulate=True))


def spectra(x):
    window = torch.hann_window(5)
    frames = torch.stft(x.flatten(1), 6, 2, 5, window, return_complex=True)
    pairs = torch.complex(x[..., 0], x[..., 1])
    parts = [torch.fft.fft(pairs, dim=0), torch.fft.ifft(pairs), torch.fft.rfft(x, dim=1), frames]
    signals = torch.istft(frames * frames.real, 6, 2, 5, window, length=19)
    return flat(*map(torch.view_as_real, parts), torch.fft.irfft(pairs, 7), torch.fft.irfft(pairs, 4), signals)


def factors(x):
    """Each is squared where its signs are free."""
    square = x[:, :3, :3] + 3 * torch.eye(3)
    (q, upper), (u, values, v) = torch.linalg.qr(x), torch.linalg.svd(x, full_matrices=False)
    lower = torch.linalg.cholesky(square @ square.mT + torch.eye(3))
    return flat(torch.linalg.solve(square, x[0, :3]), square.inverse(), lower, q**2, upper**2, u**2, values, v**2)


def ctc(x, labels, lengths, counts):
    losses = F.ctc_loss(x.log_softmax(2), labels, lengths, counts, reduction="none", zero_infinity=True)
    return flat(losses, F.ctc_loss(x.log_softmax(2), labels - 1, lengths * 0 + 5, counts, blank=3))


places = lambda s: cube(s) + [torch.tensor([[1], [0], [1]]), torch.tensor([3, 0])]
case("by_tensors", places, lambda x, i, j: flat(x[i, j], x[i, :, j], x[1, j, i], x[:, 1:, j], x[x > 0], x[:, x[0] > 0]))
case("put", lambda s: cube(s) + [torch.tensor([1, 0, 1]), torch.tensor([3, 0, 2]), r(2, 1, 1)], written)
case("angles", pair, lambda x, y: flat(x.atan2(y), (x.abs() + 1.1).acosh(), (x / 9).atanh()))
case("running", cube, lambda x: flat(x.cumprod(1), (x * (x > -1)).cumprod(-1), (x * 30).logcumsumexp(2)))
case("diagonals", cube, lambda x: flat(x.diagonal(1, 2, 0), x.diagonal(-2, 1, 2), x[0].diag_embed(), x[0, 0].outer(x[1, :, 1])))
case("median", cube, lambda x: flat(*x.median(1), x.median()))
case("search", cube, lambda x: flat(
    torch.searchsorted(x.round().sort()[0], x[..., :3].round().contiguous()),
    torch.searchsorted(x[0, 0].round().sort()[0], x.round(), right=True), x))
case("counts", lambda s: [r(9 + s), below(5, 9 + s)], lambda x, bins: flat(
    *bins.unique(return_inverse=True, return_counts=True), bins.bincount(minlength=7),
    torch.zeros(bins.max() + 1).index_add(0, bins, x)))
case("patches", lambda s: [r(1 + s, 4, 4 + 2 * s, 6)], lambda x: flat(
    x.unfold(2, 3, 2), F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)))
case("spectra", cube, spectra)
case("factors", lambda s: [r(2, 3 + 2 * s, 4)], factors)
case("ctc", lambda s: [r(5 + s, 3, 4), torch.tensor([[1, 1, 2], [3, 2, 1], [2, 2, 2]]), torch.tensor([5, 3, 2]), torch.tensor([3, s, 2])], ctc)
case("ignored", lambda s: [r(4 + s, 3), torch.tensor([2, -100, 0, 1, -100][: 4 + s]), below(5, 3) + 1], lambda x, labels, w: flat(
    F.cross_entropy(x, labels), F.cross_entropy(x, labels, reduction="none"), F.nll_loss(x, labels, w.double())))
case("antialias", lambda s: [r(2, 7 + s, 4)], lambda x: F.interpolate(x[None], (3, 6), mode="bilinear", antialias=True)[0])
volumes = lambda s: [r(1 + s, 4, 4 + s, 3, 5)]
layer_case("Conv3d", volumes, nn.Conv3d(4, 2, (2, 3, 2), (2, 1, 2), (1, 1, 0), (2, 1, 1), groups=2))
layer_case("Conv3d_same", volumes, nn.Conv3d(4, 1, 2, padding="same", bias=False))
layer_case("padding_idx", lambda s: [torch.tensor([1, 0, 2, 1, 2][: 3 + s])], nn.Embedding(3, 2, 1), names={"weight": "embedding_table"})
parts = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "layer.weight", "bias": "layer.bias"}
layer_case("WeightNorm", signals, nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2)), names=parts)

optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
schedule, rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 20), []
for _ in range(20):
    rates.append(schedule.get_last_lr()[0])
    optimizer.step()
    schedule.step()
keep("optim/one_cycle", torch.tensor(rates))
optimizer, losses, rates = torch.optim.SGD([torch.zeros(1)], 1.0), r(30).abs() + 1, []
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, threshold=0.1, min_lr=0.05)
for loss in losses:
    schedule.step(loss)
    rates.append(optimizer.param_groups[0]["lr"])
keep("optim/plateau", torch.stack([losses, torch.tensor(rates)]))

save_file(saved, pathlib.Path(__file__).with_suffix(".safetensors"), {"torch": torch.__version__})
