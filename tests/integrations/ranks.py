"""One rank of a two-process job, under each engine with and without `enable`.

Rank 0 has the longer batches, so it must give up saved tensors where rank 1 need not.
"""

import gc
import importlib
import os
import tempfile
import time
import warnings
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import transformers as hf
from accelerate import DistributedType, PartialState
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import acsolve
from acsolve.pytorch.check.measure import peak_bytes
from acsolve.pytorch.explain import report
from examples import fsdp2
from tests.ranks import serve

STEPS, SHARE = 2, 0.6  # the cap is this share of the highest unplanned peak
BUCKET = 200_000  # elements: ZeRO's, which takes a fifth of the cap


def llama(**more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes | more))


def phi():
    """Its head has a bias, and its logits are too large for the rank with the longer batches."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    return hf.PhiForCausalLM(hf.PhiConfig(vocab_size=1024, num_hidden_layers=3, **sizes))


def batches(alike=False):
    rank = 0 if alike else dist.get_rank()
    return torch.randint(256, (STEPS, 4, 24 if rank else 128), generator=seeded(rank))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def whole(tensors):
    return torch.cat([getattr(x, "full_tensor", x.clone)().flatten().float() for x in tensors])


def observed(step, gradients):
    """The step's loss, its gradients, its peak and its count of collectives."""

    def count():  # DeepSpeed makes groups of its own
        return sum(x._get_sequence_number_for_group() for x in dist.distributed_c10d._world.pg_map)

    losses = []
    before, peak = count(), peak_bytes(lambda: losses.append(step().item()))
    calls = count() - before
    return losses[0], whole(gradients()), peak, calls


def iterate(model, inputs, step=None, keeps=False):
    def usual(tokens):
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        return loss

    seen, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.5)
    for x in inputs:
        seen.append(
            observed(partial(step or usual, x), lambda: (x.grad for x in model.parameters()))
        )
        optimizer.step()
        optimizer.zero_grad(not keeps)
    return seen


class Trainer(hf.Trainer):
    """It watches each of its own steps."""

    def get_train_dataloader(self):
        return [{"input_ids": x, "labels": x} for x in batches()]

    def training_step(self, model, *arguments):
        step, weights = partial(super().training_step, model, *arguments), list(model.parameters())
        if not self.is_deepspeed_enabled:
            self.seen.append(observed(step, lambda: (x.grad for x in weights)))
            return torch.zeros(())
        from deepspeed.utils import safe_get_full_grad

        with mock.patch.object(model, "step"):  # accelerate's backward would update the weights too
            self.seen.append(observed(step, lambda: map(safe_get_full_grad, weights)))
        model.step()
        return torch.zeros(())


def trained(model, wrapper, **settings):
    """By `Trainer.train`, which is to put the model in this `wrapper`."""
    # accelerate shards only on an accelerator, so it is told that gloo's ranks have one: the CPU.
    found = (
        "gloo",
        DistributedType.MULTI_CPU if "use_cpu" in settings else DistributedType.MULTI_GPU,
    )
    settings |= {"max_steps": STEPS, "per_device_train_batch_size": 4, "save_strategy": "no"}
    settings |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"),
        mock.patch.object(PartialState, "_prepare_backend", return_value=found),
    ):
        trainer = Trainer(
            model, hf.TrainingArguments(folder, report_to=[], disable_tqdm=True, **settings)
        )
        trainer.seen = []
        trainer.train()
    hf.integrations.deepspeed.unset_hf_deepspeed_config()  # or later models are made in shards
    assert isinstance(trainer.model_wrapped, wrapper)
    return trainer.seen


def ddp(prepare):
    """The Trainer also has DDP search for unused weights."""
    return trained(prepare(llama()), nn.parallel.DistributedDataParallel, use_cpu=True)


def fsdp_by_trainer(prepare, tied=False, **config):
    """accelerate also shards the embedding alone, and the last norm together with the head."""
    model = prepare(llama(tie_word_embeddings=tied))
    return trained(model, FSDPModule, fsdp=True, fsdp_config=config)


def fsdp(prepare, **options):
    model = prepare(llama())
    for module in (*model.model.layers, model.lm_head, model):  # the head is freed before the loss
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
    wait = collectives.wait_tensor

    def wait_for_gloo_too(tensor):
        """If gloo's own thread is the last to hold a tensor, the profiler never sees it freed."""
        result = wait(tensor)
        time.sleep(0.01)
        return result

    with mock.patch.object(collectives, "wait_tensor", wait_for_gloo_too):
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


def zero(prepare, stage, make=llama):
    import deepspeed

    # Its own collectives for shared memory take minutes to compile, and gloo's will do.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    settings = {"stage": stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": 4096}
    settings |= {"stage3_prefetch_bucket_size": 4096, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": settings}
    return trained(prepare(make()), deepspeed.DeepSpeedEngine, deepspeed=config)


ENGINES = {
    "ddp": ddp,
    "fsdp2": fsdp_by_trainer,
    "fsdp2 that stays gathered": partial(fsdp_by_trainer, reshard_after_forward=False),
    "fsdp2 with tied weights": partial(fsdp_by_trainer, tied=True),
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


def arrivals(make, **keywords):
    """The order of the gradients, by which ZeRO 2 fills its buckets, or else the refusal."""
    order, model = [], make()
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    model.forward = torch.autocast("cpu", enabled=make is phi)(model.forward)
    try:
        zero(lambda model: acsolve.enable(model, **keywords), 2, lambda: model)
    except acsolve.BudgetError as error:
        return str(error)
    return order


def live_bytes():
    gc.collect()
    found = (
        x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)
    )
    return sum({x.data_ptr(): x.nbytes() for x in found}.values())


def main(*names):
    warnings.simplefilter("error", acsolve.PlanWarning)
    seen = {name: compared(ENGINES[name]) for name in names}
    model, right = ((torch.manual_seed(0), fsdp2.make_model())[1] for _ in range(2))
    seen["example"] = [fsdp2.train(acsolve.enable(model, peak=fsdp2.CAP)), fsdp2.train(right)]
    before, small = live_bytes(), acsolve.enable(llama(), memory="6MB")
    zero(lambda _: small, 3)
    seen["held by zero"] = report(small).resident.total / (live_bytes() - before)
    seen["arrivals"] = [arrivals(phi, peak="7MB"), arrivals(llama, peak="3MB", backend="aot_eager")]
    with mock.patch(f"{__name__}.batches", partial(batches, alike=True)):
        seen["too tight for eager blocks"] = arrivals(llama, peak="3MB")
    try:
        zero(lambda model: acsolve.enable(model, backend="aot_eager", blocks=False), 3)
    except acsolve.InputError as error:
        seen["refusal"] = str(error)
    return seen


if __name__ == "__main__":
    serve(main)
