"""Logits that are computed only if something reads them, which a model's caller seldom does.

To autograd they are an ordinary tensor with an ordinary history, so hooks, `retain_grad` and
`autograd.Function`s work as ever. Only their values are put off, below autograd.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from acsolve.core.errors import AcsolveError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.storages import GATHERED, PLAIN, Storageless

aten = torch.ops.aten

WIDENING = 2  # a head is worth deferring if its result is this many times wider than its input

# What models do to logits between the head and the loss.
VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default),
    *(aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.permute.default, aten.t.default),
}
POINTWISE = {
    *(aten._to_copy.default, aten.clone.default, aten.tanh.default),
    *(aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor),
}
# These need the memory itself, and do not go through the dispatcher.
_RAW = {
    *("tolist", "numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"),
    *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "share_memory_", "apply_"),
}
# By these, a caller may see or change the gradient that passes through a tensor.
_OBSERVING = {"register_hook", "retain_grad", "grad_fn", "grad", "backward"}
# These only want to know that backward has begun, or which weights it will reach.
_BYSTANDERS = (
    "torch.distributed",
    "torch.nn.parallel",
    "torch._dynamo",
    "acsolve.",
    "deepspeed.runtime.utils",
)
_UNREACHED = (
    "the loss of a model that is traced whole does not pass through the logits that it returns, so "
    "their gradient cannot be observed: use blocks='auto', or chunk=False"
)


class Change(NamedTuple):
    """An op that has been put off. Its first operand is the result of the one before."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: torch.Size  # of its result

    def __call__(self, x: Tensor) -> Tensor:
        return self.op(x, *self.args, **self.kwargs)  # type: ignore[no-any-return]


@dataclass(eq=False)
class Observers:
    """Whether anything may look at the gradient of one call's logits."""

    exist: bool = False


@dataclass(eq=False)
class Head:
    """One call of a model's last linear layer.

    While there is a `loss`, it is given each call of `cross_entropy`, and may decline.
    """

    operands: tuple[Any, ...]  # the input, the weight and the bias, as they were at the call
    loss: Callable[..., Any] | None
    is_bypassed: bool  # whether a loss has been computed that does not depend on these logits
    shape: torch.Size
    observers: Observers = field(default_factory=Observers)


@dataclass(eq=False)
class Recipe:
    """How a deferred tensor gets its values.

    A view holds this, and not the tensor that it views: `tanh` saves a view of its own result,
    which would make a cycle through autograd's graph that no collector can see.
    """

    head: Head
    is_inference: bool
    changes: tuple[Change, ...] = ()
    viewed: "Recipe | None" = None
    value: Tensor | None = None

    @property
    def is_unread(self) -> bool:
        return self.value is None and (self.viewed is None or self.viewed.is_unread)

    def computed(self) -> Tensor:
        if self.value is None:
            with torch.inference_mode(self.is_inference), torch.no_grad(), compat.no_autocast():
                if self.viewed is not None:
                    self.value = self.changes[-1](self.viewed.computed())
                else:
                    self.value = evaluate(self.head.operands, self.changes)
        return self.value

    def held(self) -> list[Tensor]:
        """What it keeps alive of the step's."""
        if self.viewed is not None:
            return self.viewed.held()
        original = vars(self.head.operands[0]).get("original", lambda: None)()
        return [x for x in (self.value, original) if x is not None]


def deferred_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    loss: Callable[..., Any] | None = None,
) -> "Deferred":
    """`functional.linear`, put off. With no `loss`, the logits' loss was computed without them."""
    operands = [input, weight, bias]
    if torch.is_autocast_enabled(kind := input.device.type):
        dtype = torch.get_autocast_dtype(kind)
        operands = [x if x is None or x.dtype is torch.double else x.to(dtype) for x in operands]
    # FSDP2 frees a weight that it has gathered, perhaps before the loss, and a lazy copy with it.
    operands = [x.clone() if x is not None and GATHERED in vars(x) else x for x in operands]
    shape = torch.Size((*input.shape[:-1], len(weight)))
    head = Head(tuple(map(_unchanging, operands)), None, loss is None, shape)
    logits: Deferred = Linear.apply(*operands, head)  # type: ignore[no-untyped-call]
    if loss is not None:
        with compat.plain_functions():
            node = logits.grad_fn
        head.loss = lambda *args, **kwargs: loss(node, operands, *args, **kwargs)
    return logits


class Deferred(Storageless):
    """A head's result after some `changes`. Any op that needs its values computes them, once."""

    recipe: Recipe
    has_storage = False

    @staticmethod
    def of(recipe: Recipe, like: Tensor, device: torch.device) -> "Deferred":
        tensor: Deferred = compat.without_storage(Deferred, like, device)
        tensor.recipe = recipe
        return tensor

    @property
    def head(self) -> Head:
        return self.recipe.head

    @property
    def changes(self) -> tuple[Change, ...]:
        return self.recipe.changes

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        with compat.plain_functions():
            found = [x for x in torch_compat.tree_leaves((args, kwargs)) if isinstance(x, Deferred)]
            if name in _OBSERVING and not _by_bystander(args, name):
                for head in (x.head for x in found):
                    if head.is_bypassed and name in ("register_hook", "retain_grad"):
                        raise AcsolveError(_UNREACHED)
                    head.observers.exist = True
            elif name == "__set__" and func.__self__.__name__ == "data" and found[0] is args[0]:
                value = computed(args[1]) if isinstance(args[1], Deferred) else args[1].detach()
                args[0].recipe = replace(args[0].recipe, viewed=None, value=value)
                args[0].has_storage = True
                return compat.give_storage(args[0], value)
            elif name in _RAW:
                return func(_plain(args[0]), *args[1:], **kwargs)
            elif func is functional.cross_entropy and found[0] is args[0] and found[0].head.loss:
                is_unread = found[0].recipe.is_unread
                if is_unread and (loss := found[0].head.loss(*args, **kwargs)) is not None:
                    return loss
            elif compat.inside_function() and not _by_bystander(args, name):
                for tensor in found:  # a kernel of its own may read them
                    computed(tensor)
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with compat.plain_functions():
            if args and isinstance(first := args[0], Deferred) and first.recipe.is_unread:
                if func in VIEWS or (func in POINTWISE and _are_constants(args[1:], first)):
                    return first._changed(func, args[1:], kwargs)
                if func.namespace == "aten" and compat.is_composite(func):
                    return func.decompose(*args, **kwargs)
            values, named = torch_compat.tree_map_only(Deferred, computed, (args, kwargs))
            result = func(*values, **named)
            if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
                with compat.plain_kernels():
                    args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
                return args[0]
            return result

    def _changed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred":
        with compat.without_modes(), torch.inference_mode(self.is_inference()):
            args = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)
            reach = sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
            like = torch.empty(
                max(0, self.storage_offset() + reach + 1), dtype=self.dtype, device="meta"
            )
            like = like.as_strided(self.shape, self.stride(), self.storage_offset())
            others = (x.to("meta") if isinstance(x, Tensor) else x for x in args)
            like = op(like, *others, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            changes = (*self.changes, Change(op, args, kwargs, like.shape))
            recipe = Recipe(
                self.head, self.is_inference(), changes, self.recipe if op in VIEWS else None
            )
            return Deferred.of(recipe, like, kwargs.get("device") or self.device)


def computed(tensor: Deferred) -> Tensor:
    """Its values, with no history."""
    value = tensor.recipe.computed()
    if not (tensor.has_storage or isinstance(value, torch_compat.FakeTensor)):  # a fake has none
        compat.give_storage(tensor, value)
        tensor.has_storage = True
    return value


def evaluate(operands: Iterable[Any], changes: Iterable[Change]) -> Tensor:
    x = functional.linear(*operands)
    for change in changes:
        x = change(x)
    return x


def held_by(values: Iterable[Any]) -> Iterator[Any]:
    """`values`, with each deferred tensor replaced by what it keeps alive of the step's."""
    for value in values:
        yield from value.recipe.held() if isinstance(value, Deferred) else (value,)


class Linear(torch.autograd.Function):
    """The head's node in autograd's graph."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Tensor:
        context.save_for_backward(x, weight)
        context.set_materialize_grads(False)
        with compat.without_modes():
            like = torch.empty(head.shape, dtype=x.dtype, device="meta")
            return Deferred.of(Recipe(head, like.is_inference()), like, x.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if (gradient := gradients[0]) is None:
            return None, None, None, None
        (x, weight), needed = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            (rows @ weight).view(x.shape) if needed[0] else None,
            rows.T @ x.reshape(len(rows), -1) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
            None,
        )


def _unchanging(tensor: Tensor | None) -> Tensor | None:
    """Its present values, whatever an optimizer does to it later."""
    if tensor is None:
        return None
    if compat.faking():
        copy = tensor.detach()
    else:
        try:
            # A write to a weight that lies in a flat buffer would copy all of that.
            # And it moves the weight, which a numpy array that shares it would not follow.
            storage = tensor.untyped_storage()
            whole = tensor.nbytes * WIDENING >= storage.nbytes() and storage.resizable()
            copy = compat.copy_on_write(tensor) if whole else tensor.detach().clone()
        except RuntimeError:  # its memory is a file's, or shared
            copy = tensor.detach().clone()
    vars(copy)["original"] = weakref.ref(tensor)
    return copy


def _plain(tensor: Deferred) -> Tensor:
    return computed(tensor).detach().requires_grad_(tensor.requires_grad)


def _are_constants(operands: Iterable[Any], logits: Tensor) -> bool:
    """Whether each is a number, or one untrained row, such as a bias."""
    rows = (x for x in operands if isinstance(x, Tensor))
    return all(
        type(x) in PLAIN
        and not x.requires_grad
        and x.dim() <= logits.dim()
        and (x.numel() == 1 or x.numel() == x.shape[-1] == logits.shape[-1])
        for x in rows
    )


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _by_bystander(args: Any, name: str) -> bool:
    """Whether the caller is a part of PyTorch or DeepSpeed that leaves gradients as they are."""
    frame: Any = sys._getframe(1)
    passing = (__name__, "torch._tensor", "torch.overrides", "torch._dynamo.eval_frame")
    while frame and frame.f_globals.get("__name__") in passing:
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_BYSTANDERS)
