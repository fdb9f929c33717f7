# @package _global_
# acsolve at five peaks, and four rivals, on five small models.
out: results/runs/readme
device: cpu
threads: 1
timeout: 3600

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: small/llama,small/gpt2,small/vit,small/resnet,small/unet
      # pytorch takes only the budgets and anneal only the peaks. The others run once.
      solver: eager,per_layer,selective,pytorch,anneal
      limit: budget:0.05,budget:0.15,budget:0.3,budget:0.5,budget:0.7,peak:0.25,peak:0.35,peak:0.45,peak:0.6,peak:0.8
