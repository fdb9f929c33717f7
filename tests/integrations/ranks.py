"""One rank of a two-process job, under each engine with and without `enable`. It prints JSON.

Rank 0 has the longer batches, so it must give up saved tensors where rank 1 need not.
"""

import importlib
import json
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import acsolve
from acsolve.pytorch.check.measure import peak_bytes
from acsolve.pytorch.explain import report
from examples import fsdp2

STEPS, SHARE = 2, 0.6  # the cap is this share of the highest unplanned peak


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes))


def batches(alike=False):
    rank = 0 if alike else dist.get_rank()
    return torch.randint(256, (STEPS, 4, 24 if rank else 128), generator=seeded(rank))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def whole(tensors):
    return torch.cat([getattr(x, "full_tensor", x.clone)().flatten().float() for x in tensors])


def iterate(model, inputs, step=None, gradients=None, update=None, keeps=False):
    """For each iteration its loss, its gradients, its peak and its count of collectives."""

    def usual(tokens):
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        return loss

    seen, count = [], dist.group.WORLD._get_sequence_number_for_group
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in inputs:
        losses, before = [], count()
        peak = peak_bytes(lambda x=x, losses=losses: losses.append((step or usual)(x).item()))
        calls = count() - before
        found = whole(gradients() if gradients else (x.grad for x in model.parameters()))
        seen.append((losses[0], found, peak, calls))
        update() if update else (optimizer.step(), optimizer.zero_grad(not keeps))
    return seen


def ddp(prepare):
    """As the Trainer starts it, which also has DDP search for unused weights."""
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", report_to=[])
        trainer = hf.Trainer(model := prepare(llama()), settings)
    wrapped = trainer.accelerator.prepare(trainer._wrap_model(model))
    assert isinstance(wrapped, nn.parallel.DistributedDataParallel)
    trainer.current_gradient_accumulation_steps = 1
    return iterate(
        model, batches(), lambda x: trainer.training_step(wrapped, {"input_ids": x, "labels": x})
    )


def fsdp(prepare, **options):
    model = prepare(llama())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    return iterate(model, batches())


def tensor_parallel(prepare):
    model, styles = llama(), {"mlp.down_proj": RowwiseParallel, "self_attn.o_proj": RowwiseParallel}
    styles |= {f"self_attn.{x}_proj": ColwiseParallel for x in "qkv"}
    styles |= {f"mlp.{x}_proj": ColwiseParallel for x in ("gate", "up")}
    for layer in model.model.layers:
        parallelize_module(
            layer, init_device_mesh("cpu", (2,)), {k: x() for k, x in styles.items()}
        )
    return iterate(prepare(model), batches(alike=True))


def pipeline(prepare):
    """Under 1F1B, two calls of the first stage wait for their backward, and one of the last."""
    torch.manual_seed(rank := dist.get_rank())
    layers = (nn.TransformerEncoderLayer(16, 2, 512, 0.0, batch_first=True) for _ in range(4))
    model = prepare(nn.Sequential(*layers))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)

    def step(x):
        losses = [torch.zeros(())] * (not rank)
        schedule.step(target=x, losses=losses) if rank else schedule.step(x)
        return sum(losses)

    # The first step makes the gradients, which `peak` then leaves out.
    first, *inputs = torch.randn(1 + STEPS, 8, 64, 16, generator=seeded(0))
    step(first)
    own = 2 * first.nbytes  # outside the model: what the stage receives, and the outputs it keeps
    seen = iterate(model, inputs, step, keeps=True)
    return [(loss, gradients, peak - own, calls) for loss, gradients, peak, calls in seen]


def zero(prepare, stage):
    import deepspeed

    # Its own collectives for shared memory take minutes to compile, and gloo's will do.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    settings = dict.fromkeys(sizes, 4096) | {
        "stage": stage,
        "stage3_param_persistence_threshold": 0,
    }
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": settings}
    model = prepare(llama())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens):
        engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
        return loss

    def gradients():
        return map(deepspeed.utils.safe_get_full_grad, model.parameters())

    return iterate(model, batches(), step, gradients, engine.step)


ENGINES = {
    "ddp": ddp,
    "fsdp2": fsdp,
    "fsdp2 that stays gathered": lambda prepare: fsdp(prepare, reshard_after_forward=False),
    "fsdp2 in float64": lambda prepare: fsdp(
        prepare, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(torch.float64)
    ),
    "tensor parallel": tensor_parallel,
    "pipeline": pipeline,
    "zero 2": lambda prepare: zero(prepare, 2),
    "zero 3": lambda prepare: zero(prepare, 3),
}


def compared(train):
    wanted, models = train(lambda model: model), []
    highest = torch.tensor(max(peak for _, _, peak, _ in wanted))
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    cap = int(SHARE * highest)
    found = train(lambda model: models.append(model) or acsolve.enable(model, peak=cap))
    losses, gradients, peaks, calls = zip(*found, strict=True)
    right_losses, right, _, right_calls = zip(*wanted, strict=True)
    return {
        "losses": [losses, right_losses],
        "error": max(
            float((a - b).norm() / b.norm()) for a, b in zip(gradients, right, strict=True)
        ),
        "used": max(peaks) / cap,
        "collectives": [calls, right_calls],
        "extra_cost": report(models[0]).extra_cost,
    }


def main(rank, store, *names):
    warnings.simplefilter("error", acsolve.PlanWarning)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    seen = {name: compared(ENGINES[name]) for name in names}
    model, right = ((torch.manual_seed(0), fsdp2.make_model())[1] for _ in range(2))
    seen["example"] = [fsdp2.train(acsolve.enable(model, peak=fsdp2.CAP)), fsdp2.train(right)]
    try:
        zero(lambda model: acsolve.enable(model, backend="aot_eager", blocks=False), 3)
    except acsolve.InputError as error:
        seen["refusal"] = str(error)
    print(f"\n{json.dumps(seen)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
