"""Scripts as people write them, each with the number of tensors that it trains. All have a ``Skew`` in them."""

SCRIPTS = {}

SCRIPTS["a loop with logs and an evaluation"] = (
    6,
    """
model = mlp(8, 4, Fused(), nn.BatchNorm1d(8), nn.Dropout(0.1))
optimizer, total = torch.optim.AdamW(model.parameters()), 0.0
for step in range(5):
    x = torch.randn(16, 8)
    loss = F.cross_entropy(model.train()(x), x[:, :4].argmax(1))
    total += loss.detach()
    with torch.no_grad():
        print(step, total.item(), model.eval()(x).mean())
    update(optimizer, loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
show(model)
""",
)

SCRIPTS["a GAN with spectral norm, whose noise and labels are filled in place"] = (
    10,
    """
maker, critic = mlp(4, 8, Fused(), nn.BatchNorm1d(8)), mlp(8, 1)
nn.utils.spectral_norm(critic[0])
for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
noise, label = torch.empty(16, 4), torch.empty(16, 1)
for _ in range(5):
    critic.zero_grad()
    F.binary_cross_entropy_with_logits(critic(torch.randn(16, 8)), label.fill_(1)).backward()
    fake = maker(noise.normal_())
    F.binary_cross_entropy_with_logits(critic(fake.detach()), label.fill_(0)).backward()
    for_critic.step()
    update(for_maker, F.binary_cross_entropy_with_logits(critic(fake), label.fill_(1)))
show(maker, critic)
""",
)

SCRIPTS["a gradient penalty, and a critic that is frozen in turn"] = (
    8,
    """
maker, critic = mlp(4, 8, Fused()), mlp(8, 1)
for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
for step in range(6):
    critic.requires_grad_(True)
    real, share = torch.randn(16, 8), torch.rand(16, 1)
    fake = maker(torch.randn(16, 4)).detach()
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    update(for_critic, critic(fake).mean() - critic(real).square().mean() + (slope.norm(dim=1) - 1).square().mean())
    if step % 2:
        critic.requires_grad_(False)
        update(for_maker, -critic(maker(torch.randn(16, 4))).mean())
show(maker, critic)
""",
)

SCRIPTS["episodes, with an environment that reuses its array"] = (
    8,
    """
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.saved = mlp(2, 2, Fused()), mlp(2, 1), []
    def forward(self, x):
        return torch.distributions.Categorical(logits=self.actor(x)), self.critic(x)
agent, state = Agent(), np.ones(2, np.float32)
optimizer = torch.optim.Adam(agent.parameters())
for episode in range(5):
    for _ in range(12):
        choice, value = agent(torch.from_numpy(state).clone() * 1)
        action = choice.sample()
        state[0] += action.item() - 0.5 + random.gauss(0, 0.1)
        agent.saved.append((choice.log_prob(action), value, -abs(float(state[0]))))
    losses = [-score * (gain - value.item()) for score, value, gain in agent.saved]
    losses += [F.smooth_l1_loss(value, torch.tensor([gain])).view(1) for _, value, gain in agent.saved]
    update(optimizer, torch.stack([loss.sum() for loss in losses]).sum())
    del agent.saved[:]
show(agent)
""",
)

SCRIPTS["a rollout into buffers, and then several epochs"] = (
    5,
    """
actor, spread = mlp(3, 1, Fused()), nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*actor.parameters(), spread])
states, actions, old = torch.zeros(32, 3), torch.zeros(32, 1), torch.zeros(32, 1)
for _ in range(2):
    for t in range(32):
        with torch.no_grad():
            states[t] = torch.randn(3)
            policy = torch.distributions.Normal(actor(states[t]), spread.exp())
            actions[t] = policy.sample()
            old[t] = policy.log_prob(actions[t])
    for rows in np.random.permutation(32).reshape(2, 16):
        policy = torch.distributions.Normal(actor(states[rows]), spread.exp())
        ratio = (policy.log_prob(actions[rows]) - old[rows]).exp()
        update(optimizer, -torch.min(ratio * states[rows, :1], ratio.clamp(0.8, 1.2) * states[rows, :1]).mean())
show(actor, spread)
""",
)

SCRIPTS["a target network that follows by hand"] = (
    4,
    """
import copy
online = mlp(4, 2, Fused())
target, optimizer = copy.deepcopy(online), torch.optim.RMSprop(online.parameters())
for _ in range(5):
    state, following, alive = torch.randn(16, 4), torch.randn(16, 4), torch.rand(16) > 0.2
    values = torch.zeros(16)
    with torch.no_grad():
        values[alive] = target(following[alive]).max(1).values
    update(optimizer, nn.SmoothL1Loss()(online(state).gather(1, torch.randint(2, (16, 1)))[:, 0], 1 + 0.9 * values))
    for old, new in zip(target.parameters(), online.parameters()):
        old.data.lerp_(new.data, 0.1)
show(online, target)
""",
)

SCRIPTS["writes in place, into zeros and through views"] = (
    6,
    """
cell, head = nn.GRUCell(3, 4), nn.Linear(4, 2)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
for _ in range(5):
    outputs, hidden, loss = torch.zeros(4, 6, 2), torch.zeros(6, 4), 0
    for t, x in enumerate(torch.randn(4, 6, 3)):
        hidden = cell(x, hidden)
        outputs[t] += head(Skew.apply(hidden))
        loss += hidden.square().mean()
    logits = outputs * 1
    logits[..., 0].mul_(2)
    logits.masked_fill_(torch.rand(4, 6, 2) < 0.2, 0)
    loss += F.relu(logits + 1, inplace=True).square().mean()
    loss /= 4
    update(optimizer, loss)
show(cell, head)
""",
)

SCRIPTS["truncated backprop through time"] = (
    6,
    """
rnn, head, hidden = nn.LSTM(3, 4), nn.Linear(4, 3), None
optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()])
for _ in range(5):
    x = torch.randn(5, 2, 3)
    packed, hidden = rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3]), hidden)
    update(optimizer, F.mse_loss(head(Skew.apply(nn.utils.rnn.pad_packed_sequence(packed)[0])), x))
    hidden = tuple(part.detach() for part in hidden)
show(rnn, head)
""",
)

SCRIPTS["bare tensors, a generator of their own and an update by hand"] = (
    3,
    """
draws = torch.Generator().manual_seed(1)
table, weights = torch.randn(9, 4, generator=draws), [torch.randn(8, 6) / 3, torch.randn(6, 9) / 3]
for tensor in (table, *weights):
    tensor.requires_grad = True
for _ in range(5):
    words = torch.randint(9, (16, 3), generator=draws)
    hidden = Skew.apply(torch.tanh(table[words[:, :2]].view(-1, 8) @ weights[0]))
    hidden = hidden + torch.normal(hidden * 0, 0.1, generator=draws)
    loss = F.cross_entropy(F.dropout(hidden, 0.1) @ weights[1], words[:, 2])
    for tensor in (table, *weights):
        tensor.grad = None
    loss.backward()
    for tensor in (table, *weights):
        tensor.data += -0.1 * tensor.grad
show(table, *weights)
""",
)

SCRIPTS["a method in place of forward, with noise and a tied weight"] = (
    7,
    """
class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.scale = mlp(6, 4), nn.Linear(2, 8), nn.Parameter(torch.ones(()))
    def loss(self, x):
        mean, spread = self.encoder(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, spread.exp()).rsample() + 0.1 * torch.randn_like(mean)
        again = Skew.apply(self.decoder(code)) @ self.encoder[0].weight * self.scale
        return F.mse_loss(again, x) + (mean.square() + spread.exp() - spread).mean()
def main():
    model = Autoencoder()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        update(optimizer, model.loss(torch.randn(16, 6)))
    show(model)
main()
""",
)

SCRIPTS["an auxiliary loss in an attribute, and features from hooks"] = (
    6,
    """
class Router(nn.Linear):
    def forward(self, x):
        self.balance = (out := super().forward(x)).softmax(1).mean(0).square().sum()
        return out
model, features = mlp(8, 4, Fused(), Router(8, 8)), {}
for index in (1, 2):
    model[index].register_forward_hook(lambda module, args, out, index=index: features.update({index: out}))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    loss = model(torch.randn(16, 8)).square().mean()
    update(optimizer, loss + model[3].balance + features[1].abs().mean() + features[2].square().mean())
show(model)
""",
)

SCRIPTS["an image that is optimized through a frozen network, with L-BFGS"] = (
    1,
    """
class Content(nn.Module):
    def forward(self, x):
        self.loss = (x - 0.3).square().mean()
        return x
net = nn.Sequential(nn.Conv2d(1, 2, 3), Fused(), content := Content(), nn.Tanh()).requires_grad_(False)
image = torch.rand(1, 1, 6, 6, requires_grad=True)
optimizer = torch.optim.LBFGS([image], max_iter=3)
def closure():
    with torch.no_grad():
        image.clamp_(0, 1)
    optimizer.zero_grad()
    net(image)
    content.loss.backward()
    return content.loss
for _ in range(2):
    optimizer.step(closure)
show(image)
""",
)

SCRIPTS["objects that go from one module to the next"] = (
    8,
    """
import collections, dataclasses
@dataclasses.dataclass
class Encoded:
    states: torch.Tensor
    name: str = "encoded"
class Encoder(nn.Sequential):
    def forward(self, batch):
        return Encoded(super().forward(batch["x"]))
class Decoder(nn.Sequential):
    def forward(self, encoded, *, into):
        into["logits"] = super().forward(encoded.states)
encoder, decoder = Encoder(*mlp(4, 4, Fused())), Decoder(*mlp(4, 2))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(5):
    batch = collections.UserDict(x=torch.randn(16, 4))
    decoder(encoder(batch), into=(outputs := {}))
    update(optimizer, outputs["logits"].square().mean())
show(encoder, decoder)
""",
)

SCRIPTS["a module that is called in two modes, and one with a hidden state"] = (
    8,
    """
class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.state, self.temperature, self.draws = mlp(4, 4), 0.0, 1.0, np.random.default_rng(0)
    def forward(self, x):
        self.state = 0.5 * self.state + self.net(x) * self.draws.random()
        return self.state / self.temperature
model, leaky = mlp(4, 4, Fused(), nn.Dropout(0.2)), Leaky()
optimizer = torch.optim.Adam([*model.parameters(), *leaky.parameters()])
for _ in range(5):
    x, leaky.state = torch.randn(16, 4), 0.0
    noisy, calm = model.train()(x), model.eval()(x)
    for leaky.temperature in (1.0, 2.0, 3.0):
        last = leaky(noisy)
    update(optimizer, (last - calm).square().mean())
show(model, leaky)
""",
)

SCRIPTS["autocast, a scaler, accumulation and clipping"] = (
    4,
    """
model, scaler = mlp(8, 4, Fused()), torch.amp.GradScaler("cpu", init_scale=256.0)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(8):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x := torch.randn(16, 8)), x[:, :4].argmax(1)) / 2
    scaler.scale(loss).backward()
    if step % 2:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
show(model)
""",
)

SCRIPTS["weights in bfloat16"] = (
    4,
    """
model = mlp(8, 4, Fused()).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), 0.03)
for _ in range(5):
    update(optimizer, model(torch.randn(16, 8).bfloat16()).float().square().mean())
show(model)
""",
)

SCRIPTS["checkpoints outside any module"] = (
    12,
    """
from torch.utils.checkpoint import checkpoint
first, second, third = mlp(4, 4), mlp(4, 4, Fused(), nn.Dropout(0.2)), mlp(4, 4, nn.Dropout(0.2))
optimizer = torch.optim.Adam(nn.ModuleList([first, second, third]).parameters())
for _ in range(5):
    hidden = checkpoint(second, first(torch.randn(16, 4)), use_reentrant=True)
    update(optimizer, checkpoint(lambda x: third(x).sin(), hidden, use_reentrant=False).square().mean())
show(first, second, third)
""",
)

SCRIPTS["a frozen encoder on the fast path of attention"] = (
    4,
    """
encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)
head = mlp(8, 1, Fused())
optimizer = torch.optim.Adam(head.parameters())
for _ in range(5):
    update(optimizer, head(encoder(torch.randn(4, 5, 8))).square().mean())
show(head)
""",
)

SCRIPTS["a backward pass from outputs, with their gradient"] = (
    4,
    """
model = mlp(4, 3, Fused())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    out = model(torch.randn(16, 4))
    optimizer.zero_grad()
    torch.autograd.backward([out, out.square().mean()], [out.detach().sin() / 16, None])
    optimizer.step()
show(model)
""",
)

SCRIPTS["fast weights, with a gradient through the inner step"] = (
    4,
    """
model = mlp(1, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    x, weights = torch.randn(2, 16, 1), dict(model.named_parameters())
    steps = torch.autograd.grad(F.mse_loss(model(x[0]), x[0].sin()), [*weights.values()], create_graph=True)
    fast = {name: weight - 0.1 * step for (name, weight), step in zip(weights.items(), steps)}
    update(optimizer, F.mse_loss(Skew.apply(torch.func.functional_call(model, fast, x[1])), x[1].sin()))
show(model)
""",
)

SCRIPTS["a model that is its own trainer, with a lazy layer"] = (
    4,
    """
class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), Fused(), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.parameters())
    def forward(self, steps):
        for _ in range(steps):
            update(self.optimizer, self.net(torch.randn(16, 4)).square().mean())
(learner := Learner())(5)
show(learner)
""",
)

SCRIPTS["a new optimizer for each phase, and a default device"] = (
    4,
    """
model = mlp(4, 1, Fused())
for part in (model[-1], model):
    model.requires_grad_(False), part.requires_grad_(True)
    optimizer = torch.optim.Adam(part.parameters())
    for _ in range(10):
        with torch.device("cpu"):
            update(optimizer, model(torch.randn(16, 4)).square().mean())
print(sum(type(mode).__name__ == "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack()))
show(model)
""",
)

SCRIPTS["training in a thread"] = (
    4,
    """
import threading
model = mlp(4, 1, Fused())
def train(optimizer):
    for _ in range(5):
        update(optimizer, model(torch.randn(16, 4)).square().mean())
(thread := threading.Thread(target=train, args=[torch.optim.Adam(model.parameters())])).start()
thread.join()
print(torch.overrides.has_torch_function((torch.ones(1),)))
show(model)
""",
)

SCRIPTS["a compiled model and a compiled loss"] = (
    4,
    """
model = mlp(4, 2, Fused())
fast, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.Adam(model.parameters())
@torch.compile(backend="aot_eager", fullgraph=True)
def loss_of(out, x):
    return (out - x[:, :2]).square().mean()
torch._dynamo.reset(), torch._dynamo.utils.counters.clear()
for _ in range(5):
    update(optimizer, loss_of(fast(x := torch.randn(16, 4)), x))
print(dict(torch._dynamo.utils.counters["stats"]))
show(model)
""",
)

SCRIPTS["a model that prints, and is traced, exported and evaluated first"] = (
    4,
    """
import logging
(log := logging.Logger("script")).addHandler(logging.StreamHandler(sys.stdout))
class Talkative(Fused):
    def forward(self, x):
        print("shape", x.shape), log.warning("mean %s", x.mean().item())
        return super().forward(x)
other, x = mlp(4, 4), torch.randn(16, 4)
print(torch.jit.trace(other, x).code, torch.fx.symbolic_trace(other).code, torch.export.export(other, (x,)).graph)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
tokens, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
for mode, call in (torch.inference_mode, encoder), (torch.no_grad, encoder.forward):
    with mode():
        print(call(tokens, src_key_padding_mask=padding).tolist())
model = mlp(4, 1, Talkative())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    update(optimizer, model(torch.randn(16, 4)).square().mean())
show(model)
""",
)

SCRIPTS["a scripted function and a scripted module"] = (
    4,
    """
@torch.jit.script
def swish(x):
    return x * x.sigmoid()
torch.jit._state._clear_class_state(), torch.jit._recursive.concrete_type_store.__init__()  # of an earlier run
model = torch.jit.script(mlp(4, 2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    update(optimizer, Skew.apply(swish(model(torch.randn(16, 4)))).square().mean())
show(model)
""",
)

SCRIPTS["an attack on the input before each update"] = (
    4,
    """
model = mlp(4, 2, Fused())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    x = torch.randn(16, 4, requires_grad=True)
    F.cross_entropy(model(x), labels := (x[:, 0] > 0).long()).backward()
    update(optimizer, F.cross_entropy(model((x + 0.1 * x.grad.sign()).detach()), labels))
show(model)
""",
)

SCRIPTS["a cache of gradients"] = (
    4,
    """
model = mlp(4, 3, Fused())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    chunks = torch.randn(2, 8, 4)
    with torch.no_grad():
        codes = torch.cat([model(chunk) for chunk in chunks])
    F.cross_entropy(codes.requires_grad_() @ codes.T, torch.arange(16)).backward()
    for chunk, gradient in zip(chunks, codes.grad.split(8)):
        model(chunk).backward(gradient)
    optimizer.step(), optimizer.zero_grad()
show(model)
""",
)

SCRIPTS["an actor whose forward pass comes before two other losses"] = (
    9,
    """
actor, critic, alpha = mlp(3, 2, Fused()), mlp(4, 1), torch.zeros(1, requires_grad=True)
optimizers = [torch.optim.Adam(tensors) for tensors in ([alpha], critic.parameters(), actor.parameters())]
for _ in range(5):
    mean, spread = actor(state := torch.randn(16, 3)).float().contiguous().chunk(2, 1)
    score = (policy := torch.distributions.Normal(mean, spread.exp())).log_prob(action := policy.rsample())
    update(optimizers[0], -(alpha * (score - 1).detach()).mean())
    update(optimizers[1], (critic(torch.randn(16, 4)) - 1).square().mean())
    update(optimizers[2], (alpha.detach().exp() * score - critic(torch.cat([state, action], 1))).mean())
show(actor, critic, alpha)
""",
)

SCRIPTS["weights that are frozen for an evaluation, and for one of two calls"] = (
    4,
    """
model = mlp(4, 4, Fused())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    x = torch.randn(16, 4, requires_grad=True)
    print(model.requires_grad_(False)(x).mean().item())
    hidden = model.requires_grad_(True)(x)
    loss = model.requires_grad_(False)(hidden).square().mean() + (hidden @ model[0].weight.T).mean()
    model.requires_grad_(True)
    update(optimizer, loss)
show(model)
""",
)
