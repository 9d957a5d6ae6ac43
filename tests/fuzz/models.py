"""A random graph of layers, with its losses and its data."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fuzz.curves import draw_curve
from tests.fuzz.layers import Tap, draw_layer, log_uniform

VOCABULARY, FEATURES, CLASSES = 20, 6, 5
POOLS = {
    "mean": lambda x: x.mean(1, keepdim=True),
    "max": lambda x: x.amax(1, keepdim=True),
    "last": lambda x: x[:, -1:],
    "none": lambda x: x,
}
LOSSES = {
    "cross entropy": lambda out, target: F.cross_entropy(out, target.argmax(-1)),
    "smoothed cross entropy": lambda out, target: F.cross_entropy(out, target.argmax(-1), label_smoothing=0.1),
    "binary cross entropy": lambda out, target: F.binary_cross_entropy_with_logits(out, target.sigmoid()),
    "squared": F.mse_loss,
    "summed squares": lambda out, target: (out - target).square().sum(),
    "absolute": F.l1_loss,
    "huber": F.smooth_l1_loss,
    "cosine": lambda out, target: 1 - F.cosine_similarity(out, target).mean(),
}


def odd(rng, chance, low, high, usual=1.0):
    return log_uniform(rng, low, high) if rng.random() < chance else usual


class Node(nn.Module):
    """Merges the earlier values at ``sources``, and applies a layer."""

    def __init__(self, rng, width, sources, layer):
        super().__init__()
        self.sources = sources
        self.merge = rng.choice(["sum", "gate", "concatenate"]) if len(sources) == 2 else None
        self.reentrant = rng.choices([None, False, True], [14, 1, 1])[0]
        self.project = nn.Linear(2 * width, width) if self.merge == "concatenate" else None
        self.before, self.layer, self.after = Tap(), layer, Tap()

    def body(self, x, other=None):
        if self.merge == "sum":
            x = x + other
        elif self.merge == "gate":
            x = x * other.sigmoid()
        elif self.merge == "concatenate":
            x = self.project(torch.cat([x, other], -1))
        return self.after(self.layer(self.before(x)))

    def forward(self, *inputs):
        if self.reentrant is None:
            return self.body(*inputs)
        return checkpoint(self.body, *inputs, use_reentrant=self.reentrant)

    def extra_repr(self):
        saving = "" if self.reentrant is None else f", checkpoint(use_reentrant={self.reentrant})"
        return f"sources={self.sources}, merge={self.merge}{saving}"


class Head(nn.Module):
    def __init__(self, rng, width, source, factor):
        super().__init__()
        self.source, self.factor = source, factor
        self.pool, self.loss = rng.choice(list(POOLS)), rng.choice(list(LOSSES))
        hidden = [nn.Linear(width, width), draw_curve(rng)] if rng.random() < 0.4 else []
        self.layers = nn.Sequential(*hidden, nn.Linear(width, CLASSES), Tap())

    def forward(self, x, target):
        out = self.layers(POOLS[self.pool](x))
        return self.factor * LOSSES[self.loss](out.flatten(0, 1), target[:, : out.shape[1]].flatten(0, 1))

    def extra_repr(self):
        return f"source={self.source}, pool={self.pool}, loss={self.loss}, factor={self.factor:.2g}"


def draw_nodes(rng, width):
    """Value 0 is the stem's, and value ``i + 1`` is node ``i``'s."""
    nodes = []
    for latest in range(
        rng.choices(range(1, 11), [0.6**size for size in range(10)])[0]
    ):  # small ones show the most a second
        sources = [latest if rng.random() < 0.8 else rng.randint(0, latest)]
        if latest and rng.random() < 0.3:
            unused = set(range(latest + 1)).difference(sources, *(node.sources for node in nodes))
            sources.append(rng.choice(sorted(unused)) if unused else rng.randint(0, latest))
        layer = rng.choice(nodes).layer if nodes and rng.random() < 0.07 else draw_layer(rng, width)
        nodes.append(Node(rng, width, sources, layer))
    return nodes


class Graph(pl.LightningModule):
    def __init__(self, rng):
        super().__init__()
        width, self.size, self.length = rng.randrange(8, 33, 4), rng.randint(4, 16), rng.randint(3, 8)
        self.tokens, self.adam = rng.random() < 0.3, rng.random() < 0.6
        self.input_scale = odd(rng, 0.2, 1e-3, 1e2)
        self.loss_scale, self.loss_offset = odd(rng, 0.3, 1e-6, 1e4), odd(rng, 0.15, 1, 1e4, usual=0.0)

        self.stem = nn.Sequential(nn.Embedding(VOCABULARY, width) if self.tokens else nn.Linear(FEATURES, width), Tap())
        self.nodes = nn.ModuleList(draw_nodes(rng, width))
        last = len(self.nodes)
        # Every loose end gets a loss, so that no parameter is left out of the graph.
        loose = sorted(set(range(last)).difference(*(node.sources for node in self.nodes)))
        extra = [rng.randrange(last)] if rng.random() < 0.2 else []
        auxiliary = [Head(rng, width, source, odd(rng, 0.5, 1e-6, 1)) for source in loose + extra]
        self.heads = nn.ModuleList([Head(rng, width, last, 1.0), *auxiliary])

        square = [m for m in self.modules() if type(m) is nn.Linear and m.weight.shape == (width, width)]
        self.tied = len(square) > 1 and rng.random() < 0.25
        if self.tied:
            one, other = rng.sample(square, 2)
            other.weight = one.weight

    def draw_batch(self):
        shape = self.size, self.length
        x = torch.randint(VOCABULARY, shape) if self.tokens else self.input_scale * torch.randn(*shape, FEATURES)
        return x, torch.randn(*shape, CLASSES)

    def training_step(self, batch, batch_idx):
        values = [self.stem(batch[0])]
        for node in self.nodes:
            values.append(node(*(values[source] for source in node.sources)))
        return self.loss_scale * (sum(head(values[head.source], batch[1]) for head in self.heads) + self.loss_offset)

    def configure_optimizers(self):
        if self.adam:
            return torch.optim.Adam(self.parameters(), 1e-3)
        return torch.optim.SGD(self.parameters(), 1e-3 / self.loss_scale, momentum=0.9)

    def extra_repr(self):
        names = "size", "length", "adam", "tied", "input_scale", "loss_scale", "loss_offset"
        return ", ".join(f"{name}={getattr(self, name):.3g}" for name in names)
