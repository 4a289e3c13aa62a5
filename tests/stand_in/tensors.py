"""Tensors on a pretend card. They stay on the CPU, and their storage carries the card's index."""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.stand_in.streams import Cards, card_index, current, current_stream

aten = torch.ops.aten
CROSS_DEVICE = {
    aten.copy_,
    aten.to,
    aten._to_copy,
    aten.index,
    aten.index_put_,
    aten._index_put_impl_,
}
READ_BY_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.allclose, aten.item}
# In inference mode these arrive whole, and not as the views and copies that they are made of.
VIEWS_THAT_MAY_COPY = {aten.to, aten.contiguous, aten.reshape, aten.flatten}
NO_WORK = {aten.lift_fresh, aten.is_set_to, aten._has_compatible_shallow_copy_type}
INHERIT = object()


class Placement(threading.local):
    card = None  # of the inputs of the torch function that is running, for its temporaries
    destination = INHERIT  # where that function was told to put its result


placement = Placement()


@contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def card_of(tensor):
    return getattr(_storage(tensor), "card", None)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Generator(torch.Generator):
    """A CPU generator that remembers which device it was asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.card = card_index(device)


PROPERTIES = {
    Tensor.device: lambda card: torch.device("cuda", card),
    Tensor.is_cuda: lambda card: True,
    Tensor.is_cpu: lambda card: False,
}


class DeviceArguments(TorchFunctionMode):
    """Answers `.device`, and turns a request for a card into one for the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "_parse_to", "device"):
            answer = PROPERTIES.get(getattr(function, "__self__", None))
            if answer and (card := card_of(args[0])) is not None:
                return answer(card)
            return function(*args, **kwargs)
        card = next((c for c in map(card_of, tensors_in(args, kwargs)) if c is not None), None)
        if name in ("to", "cuda", "cpu"):
            return _move(name, *args, **kwargs)
        if name == "get_device" and card is not None:
            return card
        if name == "pin_memory":
            return args[0]
        if name in ("tolist", "numpy", "__array__") and card is not None:
            assert name == "tolist", "NumPy cannot read a card's memory"
            current_stream(card).synchronize()
        if name == "__deepcopy__" and card is not None:
            with self:
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)

        destination = INHERIT
        if kwargs.get("device") is not None:
            destination = card = card_index(kwargs["device"])
            kwargs["device"] = kwargs["device"] if card is None else "cpu"
        if name in ("tensor", "as_tensor", "new_tensor") and (
            card is not None or "device" in kwargs
        ):
            with _placing(None, INHERIT):  # made on the host, and then copied
                made = function(*args, **kwargs)
            return _moved(made, card) if not made.is_meta else made
        if generator := kwargs.get("generator"):
            assert getattr(generator, "card", None) == card, "another device's generator"
        with _placing(card, destination):
            return function(*args, **kwargs)


@contextmanager
def _placing(card, destination):
    before = placement.card, placement.destination
    placement.card, placement.destination = card, destination
    try:
        yield
    finally:
        placement.card, placement.destination = before


def _move(name, tensor, *args, copy=False, **kwargs):
    options = {key: kwargs[key] for key in kwargs.keys() & {"memory_format"}}
    if name == "cpu":
        return _moved(tensor, None)
    if name == "cuda":
        return _moved(tensor, card_index(args[0] if args else kwargs.get("device")))
    if args and isinstance(args[0], Tensor):
        return _moved(tensor, card_of(args[0]), copy, dtype=args[0].dtype, device=args[0].device)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None:
        return _moved(tensor, card_of(tensor), copy, dtype=dtype, **options)
    card = card_index(device)
    return _moved(
        tensor, card, copy, dtype=dtype, device=device if card is None else "cpu", **options
    )


def _moved(tensor, card, copy=False, **options):
    with _placing(card, card):
        return tensor.to(copy=copy or card != card_of(tensor), **options)


class DeviceOperations(TorchDispatchMode):
    """Refuses mixed devices, notes the host's waits, and sends each operation to its stream."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        inputs = tensors_in(args, kwargs)
        cards = {card_of(tensor) for tensor in inputs if tensor.ndim or card_of(tensor) is not None}
        if kind is aten.copy_:
            card = card_of(args[0])
        elif placement.destination is not INHERIT:
            card = placement.destination
        else:
            card = next(iter(cards - {None}), None) if inputs else placement.card
        is_view = operator.is_view and kind not in VIEWS_THAT_MAY_COPY
        with unobserved():
            has_no_values = any(tensor.is_meta for tensor in inputs)
        if is_view or has_no_values or kind in NO_WORK or cards | {card} == {None}:
            return operator(*args, **kwargs)

        stream = current_stream(card if card is not None else next(iter(cards - {None})))
        is_mixed = len(cards | {card}) > 1
        # Autograd's own temporaries come from C++, which sees every tensor on the CPU.
        if is_mixed and kind not in CROSS_DEVICE and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        if kind in READ_BY_HOST or None in cards | {card}:
            stream.synchronize()
        return _submit(stream, card, operator, args, kwargs)


def _submit(stream, card, operator, args, kwargs):
    def compute():
        with unobserved():
            if operator.overloadpacket is aten._convolution:  # a CPU is slow in fp16
                wide = operator(args[0].float(), args[1].float(), *args[2:], **kwargs)
                return wide.to(args[0].dtype)
            return operator(*args, **kwargs)

    if stream.recording is not None and operator._schema.is_mutable:
        stream.submit(compute, str(operator))
        return kwargs.get("out", args[0])
    results = []
    if stream.recording is None:
        stream.submit(lambda: results.append(compute()), str(operator))
    else:
        results.append(compute())
    old = {id(_storage(tensor)) for tensor in tensors_in(args, kwargs)}
    new = [tensor for tensor in tensors_in(results) if id(_storage(tensor)) not in old]
    for tensor in new if card is not None else ():
        _storage(tensor).card = card
        Cards.allocations += 1
        if "empty" in str(operator) and tensor.is_floating_point():
            with unobserved():
                tensor.fill_(torch.nan)
    if stream.recording is not None and new:
        assert current.has_pool, "this memory would be freed while the graph still uses it"

        def recompute():
            with unobserved():
                for kept, fresh in zip(new, tensors_in(compute()), strict=True):
                    kept.copy_(fresh)

        stream.submit(recompute, str(operator))
    return results[0]
