"""Random small programs, from everything that can make recomputation go wrong."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as ckpt

ROWS, WIDTH = 192, 8
Policy = ckpt.CheckpointPolicy


@torch.library.custom_op("acsolve_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """Random, though nothing declares it."""
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda context, grad: grad)


@torch.library.custom_op("acsolve_tests::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter.add_(1)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        (x,) = context.saved_tensors
        return 3 * x**2 * grad


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * (1 + torch.rand(grad.shape, device=grad.device))


def selective(policy):
    def choose(context, op, *args, **kwargs):
        return policy if op is torch.ops.aten.addmm.default else Policy.PREFER_RECOMPUTE

    return lambda: ckpt.create_selective_checkpoint_contexts(choose)


MUST_SAVE, MUST_RECOMPUTE = selective(Policy.MUST_SAVE), selective(Policy.MUST_RECOMPUTE)


def attention(x, dropout):
    heads = x.view(4, 2, -1, WIDTH)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout).reshape(x.shape)


def read_then_update(m, x):
    y = x * m.state.exp()
    m.state.mul_(0.5).add_(x.detach().mean(0))
    return y


def update_through_a_view(m, x):
    y = x * m.state.flip(0).cos()
    m.state[:4].add_(0.25)
    return y + m.state.sin()


def update_after_a_break(m, x):
    y = m.linear(x) * m.state.cos()
    torch._dynamo.graph_break()
    m.state.add_(0.5)
    return y.tanh()


def counted(m, x):
    y = x * m.state.cos()
    count(m.state)
    return y


def broken(m, x):
    y = m.linear(x).sin()
    torch._dynamo.graph_break()
    return y * x


def unused_draw(m, x):
    torch.rand(5, device=x.device)
    return x * torch.rand(WIDTH, device=x.device)


def region(m, x, **options):
    return ckpt.checkpoint(lambda x: m.linear(x).sin() * x, x, use_reentrant=False, **options)


INGREDIENTS = {
    "linear": lambda m, x: m.linear(x),
    "residual": lambda m, x: x + F.gelu(m.linear(x)),
    "layer_norm": lambda m, x: F.layer_norm(x, (WIDTH,), m.linear.bias),
    "views": lambda m, x: torch.cat(x.t().chunk(2)[::-1]).t().sin(),
    "in_place": lambda m, x: m.linear(x).mul_(2).relu_() + x,
    "attention": lambda m, x: attention(x, 0.0),
    "attention_dropout": lambda m, x: attention(x, 0.3),
    "dropout": lambda m, x: F.dropout(m.linear(x), 0.4).tanh(),
    "channel_dropout": lambda m, x: F.dropout1d(x.t(), 0.3).t().sin(),
    "equal_draws": lambda m, x: x * torch.randn_like(x) + x.sin() * torch.randn_like(x),
    "exponential": lambda m, x: x * torch.empty_like(x).exponential_(),
    "uniform": lambda m, x: x * torch.empty(ROWS, WIDTH, device=x.device).uniform_(),
    "bernoulli": lambda m, x: x * torch.bernoulli(torch.full_like(x, 0.7)),
    "shuffle": lambda m, x: x[torch.randperm(ROWS, device=x.device)].cos(),
    "multinomial": lambda m, x: x * x.gather(1, torch.multinomial(torch.ones_like(x), 1)),
    "gumbel": lambda m, x: F.gumbel_softmax(x),
    "unused_draw": unused_draw,
    "batch_norm": lambda m, x: m.norm(x).tanh(),
    "batch_norm_twice": lambda m, x: m.norm(m.norm(x).sin()),
    "statistics_read": lambda m, x: (
        m.norm(x * m.norm.running_var.sqrt()) * m.norm.running_var.exp()
    ),
    "spectral_norm": lambda m, x: m.spectral(x).tanh(),
    "read_then_update": read_then_update,
    "update_through_a_view": update_through_a_view,
    "update_after_a_break": update_after_a_break,
    "tied": lambda m, x: F.linear(x.sin(), m.shared.weight.t()),
    "twice": lambda m, x: m.shared(m.shared(x).tanh()),
    "frozen": lambda m, x: m.frozen(x).tanh(),
    "checkpoint": region,
    "checkpoint_dropout": lambda m, x: ckpt.checkpoint(F.dropout, x.sin(), use_reentrant=False),
    "must_save": lambda m, x: region(m, x, context_fn=MUST_SAVE),
    "must_recompute": lambda m, x: region(m, x, context_fn=MUST_RECOMPUTE),
    "custom_random": lambda m, x: jitter(x).sin() * jitter(x).cos(),
    "custom_mutation": counted,
    "function": lambda m, x: Cube.apply(x.tanh()),
    "noisy_backward": lambda m, x: NoisyBackward.apply(x.sin()),
    "graph_break": broken,
}


class Layer(nn.Module):
    def __init__(self, name, shared):
        super().__init__()
        self.apply_ingredient, self.shared = INGREDIENTS[name], shared
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        if name == "spectral_norm":
            self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.register_buffer("state", torch.randn(WIDTH) / 4)

    def forward(self, x):
        return self.apply_ingredient(self, x)


class Program(nn.Module):
    def __init__(self, names, mutates_input=False):
        super().__init__()
        self.names, self.mutates_input = names, mutates_input
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.Sequential(*(Layer(name, self.first) for name in names))

    def forward(self, x):
        hidden = self.first(x.sin())
        if self.mutates_input:
            x.mul_(2)
        return (self.layers(hidden).tanh() * x.cos()).mean(1).square().sum()


def random_program(seed):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    names = choice.choices(sorted(INGREDIENTS), k=choice.randint(2, 5))
    return Program(names, choice.random() < 0.3).double()


def batches(count=2):
    return [torch.randn(ROWS, WIDTH, dtype=torch.float64) for _ in range(count)]
