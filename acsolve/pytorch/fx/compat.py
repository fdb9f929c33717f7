"""The private torch names that reading a graph needs."""

from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table


def triton_module(index: Any) -> str:
    """The name of the module that defines a traced Triton kernel."""
    kernel: Any = kernel_side_table.get_kernel(index)
    while hasattr(kernel, "fn"):  # an autotuner wraps the kernel, which wraps the function
        kernel = kernel.fn
    return str(kernel.__module__)
