"""The custom ops that are known to be pure: they keep no state, so they may run again.

Any other custom op runs exactly once, unless the user's own checkpoint would repeat it.
"""

PURE_OPS = frozenset(
    {
        "acsolve::causal_attention",
        "acsolve::causal_attention_backward",
        "acsolve::chunk_loop",
        "bitsandbytes::dequantize_4bit",
        "bitsandbytes::dequantize_blockwise",
        "bitsandbytes::gemm_4bit",
        "bitsandbytes::gemv_4bit",
        "bitsandbytes::int8_linear_matmul",
        "bitsandbytes::int8_mixed_scaled_mm",
        "bitsandbytes::int8_mm_dequant",
        "bitsandbytes::int8_scaled_mm",
        "bitsandbytes::int8_vectorwise_dequant",
        "bitsandbytes::int8_vectorwise_quant",
        # These draw random numbers if their argument `dropout_p` is not 0.
        "flash_attn::_flash_attn_forward",
        "flash_attn::_flash_attn_varlen_forward",
    }
)

# Liger registers no ops. These modules of it hold Triton kernels that are pure.
PURE_TRITON_MODULES = frozenset(
    f"liger_kernel.ops.{name}" for name in ("rms_norm", "layer_norm", "swiglu", "geglu", "rope")
)


def is_pure(op: object) -> bool:
    """True for an overload that is listed above. Those that write to `out` are not."""
    name = getattr(op, "name", None)
    return callable(name) and name() in PURE_OPS
