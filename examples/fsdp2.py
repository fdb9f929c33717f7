"""FSDP2, block by block: torchrun --standalone --nproc-per-node 2 examples/fsdp2.py"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import acsolve

CAP = "3MB"


def make_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes))


def train(model):
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    torch.manual_seed(dist.get_rank())
    for tokens in torch.randint(1024, (3, 4, 128)):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    dist.init_process_group()
    torch.manual_seed(0)
    model = make_model()
    acsolve.enable(model, peak=CAP)  # before or after sharding
    print(train(model), acsolve.explain(model), sep="\n")
    dist.destroy_process_group()
