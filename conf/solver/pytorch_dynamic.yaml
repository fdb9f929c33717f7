# Rival: PyTorch's activation_memory_budget, with its solver dynamic_memory_budget_dp.
# That takes the knee of 100 budgets up to the given one, so it may save less than it could.
name: pytorch_dynamic
