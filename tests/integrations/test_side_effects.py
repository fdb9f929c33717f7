"""Programs that write, cache or switch things where a second run, or a copy, might not follow."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acsolve
from acsolve.pytorch.explain import report

W, V = 16, 64
LOWEST = {"peak": "min", "backend": "eager"}  # "eager" only saves the time of tracing
PARTIAL = {"peak": 0.85, "backend": "eager"}
STREAMED = {"device": "cpu", "memory": "1GiB"}  # the first step streams every block
CHUNKED = {"chunk": 3}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(W, 4 * W), nn.Linear(4 * W, W)

    def dense(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x):
        return x + self.dense(x)


class Deep(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.second = nn.LayerNorm(W), Block()

    def forward(self, x):
        return self.second(x + self.dense(self.norm(x)))


class Language(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(V, W), nn.Linear(W, V)
        self.layers = nn.ModuleList(block() for _ in range(depth))

    def body(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden

    def loss(self, logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def forward(self, tokens, labels):
        logits = self.head(self.body(self.embedding(tokens)))
        return self.loss(logits, labels), logits


def data(length=32):
    return torch.randint(V, (2, 8, length), generator=torch.Generator().manual_seed(0)).unbind()


def step(model):
    (loss := model(*data())[0]).backward()
    return loss.detach()


def same_as_eager(make, run=step, atol=1e-5, **keywords):
    results = []
    for is_subject in (False, True):
        torch.manual_seed(0)
        model = Language(make) if isinstance(make, type) and issubclass(make, Block) else make()
        if is_subject:
            acsolve.enable(model, **keywords)
        results.append(seen := [])
        for _ in range(3):
            model.zero_grad()
            value = run(model)
            gradients = [x.grad if x.grad is None else x.grad.clone() for x in model.parameters()]
            seen.append((value, gradients, {k: x.clone() for k, x in model.state_dict().items()}))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=atol)


@pytest.fixture
def empty_is_nan():
    """So that reading an `empty` tensor shows every time."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_max_norm_constraint_does_not_turn_weights_into_noise(empty_is_nan):
    class MaxNorm(Deep):
        def forward(self, x):
            self.up.weight.data = torch.renorm(self.up.weight.data, 2, 0, 0.3)
            return super().forward(x)

    same_as_eager(MaxNorm, **PARTIAL)


def test_an_lru_cache_is_not_filled_with_noise(empty_is_nan):
    @functools.lru_cache(maxsize=1)
    def table(length):
        return torch.arange(length * W).view(length, W).float().sin()

    class Positional(Deep):
        def forward(self, x):
            return self.second(x + self.dense(x + table(x.shape[1])))

    def two_lengths(model):
        (loss := model(*data(32))[0] + model(*data(24))[0]).backward()
        return loss.detach()

    same_as_eager(lambda: (table.cache_clear(), Language(Positional, 2))[1], two_lengths, **PARTIAL)


def test_the_autocast_cache_is_not_filled_with_noise(empty_is_nan):
    def run(model):
        with torch.autocast("cpu"):
            loss = model(*data())[0]
        with torch.autocast("cpu"):
            loss.backward()
            with torch.no_grad():
                return model(*data())[0]

    same_as_eager(Deep, run, atol=1e-3, chunk=False, **PARTIAL)


def test_a_streamed_weight_keeps_what_forward_writes_to_it():
    class ActNorm(Block):
        def __init__(self):
            super().__init__()
            self.scale, self.is_set = nn.Parameter(torch.ones(W)), False

        def forward(self, x):
            if not self.is_set:
                with torch.no_grad():
                    self.scale.copy_(0.5 / x.std((0, 1)))
                self.is_set = True
            return super().forward(x * self.scale)

    same_as_eager(ActNorm, **STREAMED)


def test_a_buffer_that_is_rebound_through_data_is_updated_once():
    class Running(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(W))

        def forward(self, x):
            self.mean.data = 0.9 * self.mean.data + 0.1 * x.detach().mean((0, 1))
            return super().forward(x)

    same_as_eager(Running, **LOWEST)


@pytest.mark.parametrize("where", ["dict", "large buffer"])
def test_a_write_that_starts_after_a_warm_up_happens_once(where):
    class Counting(Block):
        def __init__(self):
            super().__init__()
            self.steps, self.stats = 0, {"seen": torch.zeros(())}
            self.register_buffer("usage", torch.zeros(2048, W))

        def forward(self, x):
            self.steps += 1
            if self.steps > 1:
                (self.stats["seen"] if where == "dict" else self.usage.data).add_(1)
            return super().forward(x)

    def run(model):
        return step(model), [layer.stats["seen"].clone() for layer in model.layers]

    same_as_eager(Counting, run, **LOWEST)


def test_logits_whose_data_is_assigned():
    class Clipped(Language):
        def loss(self, logits, labels):
            logits.data = logits.data.clamp(-1, 1)
            return super().loss(logits, labels)

    same_as_eager(Clipped, **CHUNKED)


def test_a_numpy_view_of_the_head_follows_its_weight():
    def run(model):
        if not hasattr(model, "view"):
            model.view = model.head.weight.detach().numpy()
        loss, _logits = model(*data())
        loss.backward()
        with torch.no_grad():
            model.head.weight -= model.head.weight.grad
        return torch.tensor(model.view)

    same_as_eager(Language, run, **CHUNKED)


def test_a_streamed_block_returns_its_bias():
    """Megatron's `skip_bias_add`."""

    class SkipsBias(Block):
        def forward(self, x):
            return F.linear(F.gelu(self.up(x)), self.down.weight), self.down.bias

    class Model(Language):
        def body(self, hidden):
            for layer in self.layers:
                y, bias = layer(hidden)
                hidden = hidden + y + bias
            return hidden

    same_as_eager(lambda: Model(SkipsBias), **STREAMED)


def test_a_gradient_penalty_with_streamed_weights():
    def run(model):
        loss = model(*data())[0]
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        (loss + sum(x.pow(2).sum() for x in gradients)).backward()

    same_as_eager(Block, run, **STREAMED)


class Biased(Block):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(W))

    def forward(self, x):
        return super().forward(x) + self.bias


@pytest.mark.parametrize(
    ("block", "limit"), [(Deep, PARTIAL), (Biased, LOWEST)], ids=["partial", "lowest"]
)
def test_an_optimizer_in_backward(block, limit):
    def make():
        model = Language(block)
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(
                lambda _, o=optimizer: o.step() or o.zero_grad()
            )
        return model

    same_as_eager(make, **limit)


def test_a_token_loss_is_masked_in_place():
    class Masked(Language):
        def loss(self, logits, labels):
            losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            losses *= labels.flatten() > 3
            return losses.mean()

    same_as_eager(Masked, **CHUNKED)


def test_a_scripted_submodule():
    class Scripted(Block):
        def __init__(self):
            super().__init__()
            self.up = torch.jit.script(self.up)

    same_as_eager(Scripted)


def test_scripted_blocks():
    same_as_eager(lambda: Language(lambda: torch.jit.script(Block())), **LOWEST)


def test_a_streamed_weight_keeps_what_forward_writes_through_data():
    class Averaged(Block):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.zeros(W), requires_grad=False)

        def forward(self, x):
            self.mean.data.lerp_(x.detach().mean((0, 1)), 0.5)
            return super().forward(x - self.mean)

    same_as_eager(Averaged, **STREAMED)


def test_a_lazy_submodule():
    class Lazy(Block):
        def __init__(self):
            super().__init__()
            self.up = nn.LazyLinear(4 * W)

    same_as_eager(Lazy)


def test_torch_func_inside_a_block():
    class Force(Block):
        def forward(self, x):
            return x + torch.func.grad(lambda y: self.dense(y).pow(2).sum())(x)

    same_as_eager(Force)


def test_batched_gradients_of_a_chunked_loss():
    def run(model):
        loss, weight = model(*data())[0], model.embedding.weight
        return torch.autograd.grad(loss, weight, torch.ones(2), is_grads_batched=True)

    same_as_eager(Block, run, **CHUNKED)


def test_weights_are_unfrozen_between_forward_and_backward():
    """As a GAN's discriminator is, around the generator's loss."""

    def run(model):
        model.layers.requires_grad_(False)
        loss = model(*data())[0]
        model.layers.requires_grad_(True)
        loss.backward()

    same_as_eager(Block, run, **LOWEST)


def test_a_global_hook_for_one_forward():
    def run(model):
        def scale(module, _, result):
            return result * 1.5 if isinstance(module, nn.Linear) else None

        with nn.modules.module.register_module_forward_hook(scale):
            loss = model(*data())[0]
        loss.backward()

    same_as_eager(Block, run, **LOWEST)


def test_a_large_buffer_that_is_updated_before_backward_is_named():
    class Bank(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.randn(2048, W))

        def forward(self, x):
            return x + self.dense(x + self.bank[:32])

    def run(model):
        loss = model(*data())[0]
        for layer in model.layers:
            layer.bank[:8] = torch.randn(8, W)
        loss.backward()

    with pytest.raises(RuntimeError, match="an input or a weight of Bank"):
        same_as_eager(Bank, run, **LOWEST)


def test_peft_adapters_are_switched_between_two_calls():
    import peft
    import transformers as hf

    def trained(prepare):
        torch.manual_seed(0)
        sizes = {"vocab_size": V, "hidden_size": W, "intermediate_size": 32, "num_hidden_layers": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2))
        config = functools.partial(peft.LoraConfig, r=2, init_lora_weights=False)
        model = peft.get_peft_model(model, config()).train()
        model.add_adapter("other", config())
        prepare(model)
        tokens, loss = data()[0], 0
        for name in ("default", "other"):
            model.set_adapter(name)
            loss = loss + model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return [x.grad for x in model.parameters()]

    found = trained(lambda model: acsolve.enable(model, **LOWEST))
    torch.testing.assert_close(found, trained(lambda model: None), rtol=1e-3, atol=1e-5)


class Branch(Block):
    """Eager saves nothing of its input, so the caller may overwrite that."""

    def forward(self, x):
        return self.dense(x + 1)


class Overwriting(Branch):
    def forward(self, x):
        return self.dense(x.mul_(2) + 1)


@pytest.mark.parametrize("by_a_block", [False, True])
def test_the_input_of_a_traced_block_is_overwritten_later(by_a_block):
    class Net(Language):
        def body(self, hidden):
            for layer, other in zip(self.layers, self.others, strict=True):
                branch = layer(hidden)
                hidden = other(hidden) + branch if by_a_block else hidden.add_(branch)
            return hidden

    def make():
        model = Net(Branch)
        model.others = nn.ModuleList(Overwriting() for _ in model.layers)
        return model

    same_as_eager(make, peak="min", backend="aot_eager", blocks=(Branch, Overwriting))


def test_a_traced_block_holds_its_input_once_and_runs_again_once():
    model = acsolve.enable(Language(Deep, depth=8), peak="min", backend="aot_eager", chunk=False)
    step(model)
    found = report(model)
    assert not any(plan.is_run_again for plan in found.calls)
    assert found.extra_cost < 1.5 * found.checkpointing_cost
