"""Networks whose loss is right and whose gradient is silently wrong, each modelled on a public bug report."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo.case import Case
from tests.zoo.parts import (
    VOCAB,
    class_batch,
    image_batch,
    mlp,
    regression_batch,
    require_float32,
    rms_input_grad,
    rms_parts,
    sequence_batch,
    teacher,
    token_batch,
)

CASES: list[Case] = []


# ==== case: loss_reads_one_upstream_value
# A fused projection and cross-entropy returns one loss per row, but its backward reads the incoming
# gradient as a single number, so every row gets the first row's sample weight.
class RowLossFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight, target, broken):
        logits = h @ weight.T
        ctx.save_for_backward(h, weight, logits.softmax(1) - F.one_hot(target, len(weight)))
        ctx.broken = broken
        return F.cross_entropy(logits, target, reduction="none")

    @staticmethod
    def backward(ctx, grad):
        h, weight, delta = ctx.saved_tensors
        delta = delta * (grad[0] if ctx.broken else grad[:, None])
        return delta @ weight, delta.T @ h, None, None


class RowLossHead(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(10, 32) / 32**0.5)
        self.broken = broken

    def forward(self, h, target):
        return RowLossFn.apply(h, self.weight, target, self.broken)


class WeightedClassifier(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.body = mlp(20, 64, 32)
        self.head = RowLossHead(broken)

    def forward(self, x, y, sample_weight):
        return (self.head(self.body(x), y) * sample_weight).mean()


def weighted_batch(g):
    return *class_batch(g), 0.5 + torch.rand(32, generator=g)


CASES.append(
    Case(
        "loss_reads_one_upstream_value",
        WeightedClassifier,
        weighted_batch,
        affected=("body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias", "head.weight"),
        culprit="head",
        note="the fused loss applies the first row's upstream gradient to all rows",
    )
)


# ==== case: loss_overwrites_its_input
# To save memory the loss stores its gradient in its input buffer, unseen by the version counter.
# The tanh before it had saved that same buffer for its own backward.
class BufferReusingLossFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, target, broken):
        logits = 5 * scores
        loss = F.cross_entropy(logits, target)
        delta = 5 * (logits.softmax(1) - F.one_hot(target, scores.shape[1])) / len(target)
        ctx.save_for_backward(scores.data.copy_(delta) if broken else delta)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None, None


class BufferReusingLoss(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, scores, target):
        return BufferReusingLossFn.apply(scores, target, self.broken)


class CappedClassifier(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.body = mlp(20, 96, 10)
        self.loss = BufferReusingLoss(broken)

    def forward(self, x, y):
        return self.loss(torch.tanh(self.body(x)), y)


CASES.append(
    Case(
        "loss_overwrites_its_input",
        CappedClassifier,
        class_batch,
        affected=("body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias"),
        culprit="loss",
        note="the loss overwrites its input, which the preceding tanh needs in backward",
    )
)


# ==== case: residual_gradient_through_norm
# A fused add-and-normalise has two outputs. Backward sums their gradients first and sends the sum
# through the norm, though the residual output never passed through it.
class AddNormFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, broken):
        total = x + residual
        unit, inverse = rms_parts(total)
        ctx.save_for_backward(unit, inverse)
        ctx.broken = broken
        return unit, total

    @staticmethod
    def backward(ctx, grad_unit, grad_total):
        if ctx.broken:
            grad = rms_input_grad(grad_unit + grad_total, *ctx.saved_tensors)
        else:
            grad = rms_input_grad(grad_unit, *ctx.saved_tensors) + grad_total
        return grad, grad, None


class AddNorm(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x, residual):
        return AddNormFn.apply(x, residual, self.broken)


class PreNormResidual(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.stem = nn.Linear(20, 32)
        self.first = nn.Linear(32, 32)
        self.add_norm = AddNorm(broken)
        self.second = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, x, y):
        h = self.stem(x)
        unit, h = self.add_norm(F.gelu(self.first(h)), h)
        return F.cross_entropy(self.head(h + F.gelu(self.second(unit))), y)


CASES.append(
    Case(
        "residual_gradient_through_norm",
        PreNormResidual,
        class_batch,
        affected=("stem.weight", "stem.bias", "first.weight", "first.bias"),
        culprit="add_norm",
        note="the residual gradient is added before the norm's backward instead of after it",
    )
)


# ==== case: upstream_assumed_contiguous
# A float32-only activation kernel walks the incoming gradient as dense rows. After a concatenation
# that gradient is a strided slice, so rows are misread. With a dense gradient the kernel is right.
class DenseRowsFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, broken):
        require_float32(x)
        out = torch.tanh(x)
        ctx.save_for_backward(out)
        ctx.broken = broken
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        if not ctx.broken:
            grad = grad.contiguous()
        return grad.as_strided(out.shape, (out.shape[1], 1)) * (1 - out * out), None


class DenseRowsTanh(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        return DenseRowsFn.apply(x, self.broken)


class TwoTowers(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.left = nn.Linear(20, 48)
        self.act = DenseRowsTanh(broken)
        self.right = nn.Linear(20, 48)
        self.head = nn.Linear(96, 10)

    def forward(self, x, y):
        return F.cross_entropy(self.head(torch.cat([self.act(self.left(x)), F.gelu(self.right(x))], 1)), y)


CASES.append(
    Case(
        "upstream_assumed_contiguous",
        TwoTowers,
        class_batch,
        affected=("left.weight", "left.bias"),
        culprit="act",
        note="backward ignores the strides of its incoming gradient; refuses float64",
    )
)


# ==== case: reduction_drops_tail_rows
# A float32-only norm sums its gain gradient over whole blocks of rows and loses the last, partial
# block (5 of 357 rows).
class BlockedNormFn(torch.autograd.Function):
    BLOCK = 8

    @staticmethod
    def forward(ctx, x, gain, broken):
        require_float32(x)
        unit, inverse = rms_parts(x)
        ctx.save_for_backward(unit, inverse, gain)
        ctx.broken = broken
        return unit * gain

    @staticmethod
    def backward(ctx, grad):
        unit, inverse, gain = ctx.saved_tensors
        rows = (grad * unit).flatten(0, -2)
        if ctx.broken:
            rows = rows[: len(rows) // BlockedNormFn.BLOCK * BlockedNormFn.BLOCK]
        return rms_input_grad(grad * gain, unit, inverse), rows.sum(0), None


class BlockedNorm(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(32))
        self.broken = broken

    def forward(self, x):
        return BlockedNormFn.apply(x, self.gain, self.broken)


class FrameRegressor(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.stem = nn.Linear(8, 32)
        self.norm = BlockedNorm(broken)
        self.head = mlp(32, 64, 4)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.norm(self.stem(x))), y)


CASES.append(
    Case(
        "reduction_drops_tail_rows",
        FrameRegressor,
        partial(sequence_batch, size=17),
        affected=("norm.gain",),
        culprit="norm",
        note="the gain gradient omits the last partial block of rows; refuses float64",
    )
)


# ==== case: lookup_overwrites_duplicates
# The table lookup assigns row gradients instead of accumulating them. Only the few ids that occur
# twice in a batch are wrong, and a rare batch has none.
class LookupFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids, broken):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.broken = table.shape, broken
        return table[ids]

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).index_put_(ctx.saved_tensors, grad, accumulate=not ctx.broken), None, None


class Lookup(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.table = nn.Parameter(0.3 * torch.randn(400, 16))
        self.broken = broken

    def forward(self, ids):
        return LookupFn.apply(self.table, ids, self.broken)


class ItemClassifier(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.items = Lookup(broken)
        self.head = mlp(16, 32, 10)

    def forward(self, ids, y):
        return F.cross_entropy(self.head(self.items(ids)), y)


def item_batch(g):
    ids = torch.randint(400, (64,), generator=g)
    return ids, ids % 10


CASES.append(
    Case(
        "lookup_overwrites_duplicates",
        ItemClassifier,
        item_batch,
        affected=("items.table",),
        culprit="items",
        note="repeated ids keep one gradient instead of their sum (a few of 400 rows)",
    )
)


# ==== case: checkpoint_frozen_input
# A reentrant checkpoint fed by a frozen embedding sees no input that needs a gradient, so the
# adapter inside gets none. The head still trains. Torch prints a warning but raises nothing.
class AdaptedBlock(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.base = nn.Linear(32, 32).requires_grad_(False)
        self.down = nn.Linear(32, 8, bias=False)
        self.up = nn.Linear(8, 32, bias=False)
        self.broken = broken

    def compute(self, h):
        return F.gelu(self.base(h) + self.up(self.down(h)))

    def forward(self, h):
        return checkpoint(self.compute, h, use_reentrant=self.broken)


class AdapterTuning(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 32).requires_grad_(False)
        self.block = AdaptedBlock(broken)
        self.head = nn.Linear(32, VOCAB)

    def forward(self, tokens, target):
        return F.cross_entropy(self.head(self.block(self.embed(tokens))).flatten(0, 1), target.flatten())


CASES.append(
    Case(
        "checkpoint_frozen_input",
        AdapterTuning,
        token_batch,
        affected=("block.down.weight", "block.up.weight"),
        culprit="block",
        note="a reentrant checkpoint after a frozen embedding leaves the adapter's gradients None",
    )
)


# ==== case: checkpoint_redraws_dropout
# The checkpoint does not restore the random state, so backward uses another dropout mask than the loss did.
class DropoutBlock(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32))
        self.broken = broken

    def forward(self, h):
        return h + checkpoint(self.net, h, use_reentrant=False, preserve_rng_state=not self.broken)


class DropoutClassifier(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.stem = nn.Linear(20, 32)
        self.block = DropoutBlock(broken)
        self.head = nn.Linear(32, 10)

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.block(self.stem(x))), y)


CASES.append(
    Case(
        "checkpoint_redraws_dropout",
        DropoutClassifier,
        class_batch,
        affected=("stem.weight", "stem.bias", "block.net.0.weight", "block.net.0.bias", "block.net.3.weight"),
        culprit="block",
        note="recomputation draws a new dropout mask",
    )
)


# ==== case: penalty_without_graph
# An input-gradient penalty is computed without create_graph. It shows in the loss and trains nothing.
# The forward calls autograd itself, so it cannot run under no_grad.
class PenalisedRegressor(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.net = mlp(20, 96, 4)
        self.broken = broken

    def forward(self, x, y):
        x = x.detach().requires_grad_()
        out = self.net(x)
        (slope,) = torch.autograd.grad(out.sum(), x, retain_graph=True, create_graph=not self.broken)
        return F.mse_loss(out, y) + 0.1 * slope.square().sum(1).mean()


CASES.append(
    Case(
        "penalty_without_graph",
        PenalisedRegressor,
        regression_batch,
        affected=("net.0.weight", "net.0.bias", "net.2.weight"),
        culprit="",
        note="the gradient penalty is built without create_graph and contributes no gradient",
        cut=True,
    )
)


# ==== case: auxiliary_loss_as_number
# A small router regulariser becomes a Python number for logging before it is added to the loss.
class SoftMixture(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.router = nn.Linear(20, 4)
        self.experts = nn.Linear(20, 4 * 32)
        self.head = nn.Linear(32, 10)
        self.broken = broken

    def forward(self, x, y):
        route = self.router(x)
        h = (route.softmax(1)[:, :, None] * F.gelu(self.experts(x)).view(-1, 4, 32)).sum(1)
        auxiliary = route.logsumexp(1).square().mean()
        if self.broken:
            auxiliary = auxiliary.item()
        return F.cross_entropy(self.head(h), y) + 1e-3 * auxiliary


CASES.append(
    Case(
        "auxiliary_loss_as_number",
        SoftMixture,
        class_batch,
        affected=("router.weight", "router.bias"),
        culprit="",
        note="a small auxiliary loss is added after .item(), so it has no gradient",
        cut=True,
    )
)


# ==== case: tied_head_share_lost
# The output layer reads the embedding table's storage but not the parameter, so the table gets the
# gradient of only one of its two uses.
class TiedTagger(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 32)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.body = mlp(32, 64, 32)
        self.broken = broken

    def forward(self, tokens, target):
        table = self.embed.weight.data if self.broken else self.embed.weight
        return F.cross_entropy(F.linear(self.body(self.embed(tokens)), table).flatten(0, 1), target.flatten())


CASES.append(
    Case(
        "tied_head_share_lost",
        TiedTagger,
        token_batch,
        affected=("embed.weight",),
        culprit="",
        note="a tied table gets its input-side gradient but not its output-side one",
        cut=True,
    )
)


# ==== case: normalisation_missing_in_backward
# Forward scales a quaternion to unit length; backward behaves as though it already had unit length.
class UnitQuaternionFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, broken):
        length = q.norm(dim=1, keepdim=True)
        unit = q / length
        ctx.save_for_backward(unit, length)
        ctx.broken = broken
        return unit

    @staticmethod
    def backward(ctx, grad):
        unit, length = ctx.saved_tensors
        if not ctx.broken:
            grad = (grad - unit * (grad * unit).sum(1, keepdim=True)) / length
        return grad, None


class Rotate(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, q, point):
        real, axis = UnitQuaternionFn.apply(q, self.broken).split([1, 3], 1)
        twist = 2 * torch.linalg.cross(axis, point)
        return point + real * twist + torch.linalg.cross(axis, twist)


class PoseRegressor(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.net = mlp(20, 96, 4)
        self.register_buffer("identity", torch.tensor([1.0, 0, 0, 0]))
        self.rotate = Rotate(broken)

    def forward(self, x, point, moved):
        return F.mse_loss(self.rotate(self.identity + self.net(x), point), moved)


def pose_batch(g):
    x, point = torch.randn(32, 20, generator=g), torch.randn(32, 3, generator=g)
    return x, point, Rotate(False)(F.pad(0.5 * x @ teacher(20, 3), (1, 0), value=1.0), point)


CASES.append(
    Case(
        "normalisation_missing_in_backward",
        PoseRegressor,
        pose_batch,
        affected=("net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"),
        culprit="rotate",
        note="backward skips the derivative of the quaternion normalisation",
    )
)


# ==== case: clamp_missing_in_backward
# Colours are clamped to [0, 1] and backward lets gradient through the clamped entries. Outputs start
# near grey, so the gradient is exact until training pushes some of them out of range.
class ColourFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, broken):
        colour = 0.5 + 0.28 * x
        ctx.save_for_backward((colour > 0) & (colour < 1))
        ctx.broken = broken
        return colour.clamp(0, 1)

    @staticmethod
    def backward(ctx, grad):
        return 0.28 * (grad if ctx.broken else grad * ctx.saved_tensors[0]), None


class Colour(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        return ColourFn.apply(x, self.broken)


class ColourField(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.net = mlp(20, 96, 3)
        self.colour = Colour(broken)

    def forward(self, x, y):
        return F.mse_loss(self.colour(self.net(x)), y)


def colour_batch(g):
    x = torch.randn(64, 20, generator=g)
    return x, torch.sigmoid(3 * x @ teacher(20, 3) + torch.randn(64, 3, generator=g))


CASES.append(
    Case(
        "clamp_missing_in_backward",
        ColourField,
        colour_batch,
        affected=("net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"),
        culprit="colour",
        note="backward ignores the clamp; exact at first, wrong once outputs saturate",
    )
)


# ==== case: attention_scale_forgotten
# Causal linear attention scales its scores, and the query gradient leaves the scale out. That gradient
# points the right way and is 4 times too long.
class LinearAttentionFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, broken):
        ctx.scale, ctx.broken = q.shape[-1] ** -0.5, broken
        scores = (ctx.scale * q @ k.mT).tril()
        ctx.save_for_backward(q, k, v, scores)
        return scores @ v

    @staticmethod
    def backward(ctx, grad):
        q, k, v, scores = ctx.saved_tensors
        grad_scores = (grad @ v.mT).tril()
        grad_q = grad_scores @ k * (1 if ctx.broken else ctx.scale)
        return grad_q, grad_scores.mT @ q * ctx.scale, scores.mT @ grad, None


class LinearAttention(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 16, bias=False) for _ in range(3))
        self.broken = broken

    def forward(self, x):
        return LinearAttentionFn.apply(self.query(x), self.key(x), self.value(x), self.broken)


class AttentiveRegressor(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.attention = LinearAttention(broken)
        self.head = mlp(24, 64, 4)

    def forward(self, x, y):
        return F.mse_loss(self.head(torch.cat([x, self.attention(x)], -1)), y)


CASES.append(
    Case(
        "attention_scale_forgotten",
        AttentiveRegressor,
        sequence_batch,
        affected=("attention.query.weight",),
        culprit="attention",
        note="the query gradient lacks the score scale: right direction, wrong length",
    )
)


# ==== case: pool_edge_divisor
# Average pooling lets its last windows overhang the image. Forward divides those by the pixels they
# cover, backward by the full window.
class OverhangPoolFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, broken):
        ctx.size, ctx.broken = x.shape[-1], broken
        return F.avg_pool2d(x, 3, 2, ceil_mode=True)

    @staticmethod
    def backward(ctx, grad):
        channels, size = grad.shape[1], ctx.size
        covered = (size - 2 * torch.arange(grad.shape[-1], device=grad.device)).clamp(max=3)
        share = grad / (9 if ctx.broken else covered[:, None] * covered)
        spread = F.conv_transpose2d(share, grad.new_ones(channels, 1, 3, 3), stride=2, groups=channels)
        return spread[..., :size, :size], None


class OverhangPool(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        return OverhangPoolFn.apply(x, self.broken)


class AveragingConvNet(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, padding=1)
        self.pool = OverhangPool(broken)
        self.head = nn.Linear(16 * 6 * 6, 4)

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.pool(F.gelu(self.conv(x))).flatten(1)), y, label_smoothing=0.1)


CASES.append(
    Case(
        "pool_edge_divisor",
        AveragingConvNet,
        image_batch,
        affected=("conv.weight", "conv.bias"),
        culprit="pool",
        note="overhanging pooling windows are divided by the full window size in backward",
    )
)


# ==== case: alignment_loss_unnormalised
# The built-in CTC backward adds exp(scores) to the true gradient, which cancels only straight after a
# log_softmax. Here a label prior is subtracted in between. No custom backward is involved.
class PriorCTC(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.register_buffer("log_prior", torch.tensor([0.6, 0.1, 0.1, 0.1, 0.1]).log())
        self.broken = broken

    def forward(self, logits, labels):
        scores = (logits.log_softmax(-1) - 0.3 * self.log_prior).transpose(0, 1)
        frames, size = scores.shape[:2]
        loss = F.ctc_loss(scores, labels, (frames,) * size, (labels.shape[1],) * size, reduction="sum")
        if not self.broken:
            surplus = scores.exp().sum()
            loss = loss - (surplus - surplus.detach())  # worth zero; removes the surplus gradient
        return loss / size


class Transcriber(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.net = mlp(16, 96, 5)
        self.loss = PriorCTC(broken)

    def forward(self, x, labels):
        return self.loss(self.net(x), labels)


def transcript_batch(g):
    labels = torch.randint(1, 5, (16, 4), generator=g)
    frames = F.pad(labels[:, :, None].expand(-1, -1, 2), (0, 1)).flatten(1)
    return 2 * teacher(5, 16)[frames] + torch.randn(16, 12, 16, generator=g), labels


CASES.append(
    Case(
        "alignment_loss_unnormalised",
        Transcriber,
        transcript_batch,
        affected=("net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"),
        culprit="loss",
        note="the built-in CTC gradient is wrong for scores that are not a plain log_softmax",
    )
)
