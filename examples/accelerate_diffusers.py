"""A diffusion transformer in an accelerate loop: python examples/accelerate_diffusers.py

It needs accelerate and diffusers.
"""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, DiTTransformer2DModel

import acsolve

CAP = "2.5MB"


def make_model():
    return DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=4, num_embeds_ada_norm=10
    )


def train(model, folder):
    accelerator = Accelerator(gradient_accumulation_steps=2, project_dir=folder)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    scheduler, losses = DDPMScheduler(), []
    for _ in range(4):
        images, noise = torch.randn(2, 1, 4, 32, 32)
        time, label = torch.randint(1000, (1,)), torch.randint(10, (1,))
        with accelerator.accumulate(model):
            guess = model(scheduler.add_noise(images, noise, time), time, label).sample
            loss = torch.nn.functional.mse_loss(guess, noise)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    model = make_model()
    acsolve.enable(model, peak=CAP)
    print(train(model, None), acsolve.explain(model), sep="\n")
