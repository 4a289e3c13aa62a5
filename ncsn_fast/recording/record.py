"""Records one call to a module, giving its graph or the reason why it has none."""

import copy
import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from ncsn_fast.recording import numbers
from ncsn_fast.recording.call import NUMBERS, PLAIN_VALUES, Call
from ncsn_fast.recording.graph import Input, Node, Weight, input_node, ordered
from ncsn_fast.recording.modes import FunctionMode, OperationMode
from ncsn_fast.recording.observer import Observer
from ncsn_fast.recording.python_state import PythonState
from ncsn_fast.recording.recorder import Recorder, Unrecordable
from ncsn_fast.recording.shapes import as_key, aten
from ncsn_fast.recording.snapshot import Snapshot
from ncsn_fast.recording.threads import in_new_thread
from ncsn_fast.recording.undo import undo_changes

_lock = threading.Lock()  # a recording replaces some globals while it lasts


def is_recording() -> bool:
    """Whether this thread is inside a `forward` that is being recorded."""
    return isinstance(sys.getprofile(), Observer)


@dataclass(frozen=True, eq=False)
class Graph:
    """What a call computes. Its inputs are the call's tensors, then any numbers that it takes."""

    device: torch.device
    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    result: Any  # what the module returned, with a node in place of each tensor
    hides_gradients: bool  # autograd on this graph might not give the module's own gradients

    @cached_property
    def weights(self) -> list[Weight]:
        return list(frozenset().union(*(output.weights for output in self.outputs)))

    @cached_property
    def detached(self) -> set[Node]:
        return {node for node in ordered(self.outputs) if node.is_a(aten.detach)}

    @cached_property
    def gradient_sources(self) -> list[set[Node]]:
        """For each output, the nodes that it depends on other than through `detach`."""
        return [set(ordered([output], self.detached)) for output in self.outputs]

    def result_from(self, tensors: Sequence[Tensor]) -> Any:
        """Rebuild what the module returns from one tensor for each of the `outputs`."""
        if isinstance(self.result, Node):
            return tensors[0]
        values = dict(zip(self.outputs, tensors, strict=True))
        unused = dict(values)

        def fill(leaf: Any) -> Any:
            """The tensor for a leaf. A repeated node gets a copy, so that results stay distinct."""
            if not isinstance(leaf, Node):
                return leaf
            return unused.pop(leaf) if leaf in unused else values[leaf].clone()

        return _map_result(fill, self.result)


class Recording:
    """A call's graph, with all that has to stay the same for the graph to remain valid.

    If the call cannot be recorded, `graph` is None and `refusal` says why.
    """

    def __init__(self, module: nn.Module, call: Call, takes_numbers: bool) -> None:
        self.fixed_numbers = None if takes_numbers else as_key(call.numbers)
        self.graph: Graph | None = None
        self.error: Exception | None = None  # what the module raised, if anything
        recorder, state = Recorder(call), PythonState(module)
        observer = Observer(recorder, state)
        try:
            graph = _record_graph(module, call, takes_numbers, observer)
        except Unrecordable:
            pass
        except Exception as error:
            self.error = error.with_traceback(None)
            recorder.refusal = recorder.refusal or f"it fails on tensors with no values ({error})"
        finally:
            changed = undo_changes(state)
        self.refusal = recorder.refusal or (changed and f"it changes {changed} as it runs")
        # Only the first real call fills a cache or imports, so a later recording may succeed.
        self.may_pass_later = observer.imports or bool(changed)
        if not self.refusal:
            self.graph = graph
        self.snapshot, self.values_read = Snapshot(state), recorder.values_read
        self.conditions, self.had_values = recorder.conditions, call.has_values
        self.tensors = list(recorder.held.values())
        self.memories = [tensor.detach() for tensor in self.tensors]
        names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
        for weight in recorder.weights:
            weight.name = names.get(id(weight.tensor), "")

    def is_current(self, module: nn.Module) -> bool:
        """Whether recording again would give the same result. The weights' values may differ."""
        return (
            not self.may_pass_later
            and self.snapshot.is_unchanged(module)
            and all(map(Tensor.is_set_to, self.tensors, self.memories))  # `.data` can be assigned
            and all(read() == value for read, value in self.values_read)
        )

    def serves(self, call: Call) -> bool:
        """Whether this recording holds for the numbers and tensor values of `call`.

        The call must have the same signature as the recorded one.
        """
        if self.fixed_numbers is not None and self.fixed_numbers != as_key(call.numbers):
            return False
        if call.has_values != self.had_values and (self.conditions or self.refusal):
            return False
        return all(condition(self.inputs(call)) == value for condition, value in self.conditions)

    def inputs(self, call: Call) -> list[Tensor]:
        given = call.numbers if self.fixed_numbers is None else ()
        return [*call.tensors, *map(numbers.as_tensor, given)]


def record(module: nn.Module, call: Call) -> Recording:
    """Record a call by running `forward` on meta tensors, and leave the module as it was."""

    def attempt() -> Recording:
        torch.set_grad_enabled(call.has_gradients)
        try:
            recording = Recording(module, call, takes_numbers=True)
            if not (call.numbers and recording.error):
                return recording
        except numbers.NeedsValue:
            pass
        return Recording(module, call, takes_numbers=False)

    with _lock:
        return in_new_thread(attempt, call.device).result()


def _record_graph(module: nn.Module, call: Call, takes_numbers: bool, observer: Observer) -> Graph:
    """Run the module on placeholders under observation, and return the graph that it makes."""
    recorder, given = observer.recorder, call.numbers if takes_numbers else []
    examples = [*call.tensors, *map(numbers.as_tensor, given)]
    inputs = [input_node(k, example, call.device) for k, example in enumerate(examples)]
    placeholders = list(map(recorder.placeholder, inputs, examples))
    tensors = dict(zip(map(id, call.tensors), placeholders, strict=False))
    scalars = iter(placeholders[len(call.tensors) :])
    recorder.has_numbers = bool(given)
    recorder.arguments = dict(zip(inputs, examples, strict=True)) if call.has_values else {}

    def stand_in(value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            return tensors[id(value)]
        if given and type(value) in NUMBERS:
            return numbers.Number(type(value), next(scalars))
        if not isinstance(value, PLAIN_VALUES):
            recorder.refuse(f"an argument is a {type(value).__name__}")
        return value

    args, kwargs = call.arguments(list(map(stand_in, call.values)))
    leaves, structure = tree_flatten([args, kwargs])
    # Below autograd, operations such as `conv2d` and `group_norm` arrive whole.
    whole_operations = torch._C._AutoDispatchBelowADInplaceOrView()
    with whole_operations, OperationMode(recorder), FunctionMode(recorder):
        result = observer.watch(module, *args, **kwargs)
    leaves_now, structure_now = tree_flatten([args, kwargs])
    if structure_now != structure or not all(map(is_, leaves_now, leaves)):
        recorder.refuse("it changes a list or a dict among its arguments")
    outputs: dict[Node, None] = {}

    def as_node(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            outputs[node := recorder.node_of(leaf)] = None
            return node
        if type(leaf) is numbers.Number:
            raise numbers.NeedsValue
        if not isinstance(leaf, PLAIN_VALUES):
            recorder.refuse(f"it returns a {type(leaf).__name__}")
        return leaf

    result = _map_result(as_node, result)
    layers = module.modules() if call.has_gradients else ()
    has_hooks = any(any(m._get_backward_hooks()) or m._get_backward_pre_hooks() for m in layers)
    hides_gradients = recorder.hides_gradients or has_hooks
    return Graph(call.device, tuple(inputs), tuple(outputs), result, hides_gradients)


def _map_result(function: Callable[[Any], Any], result: Any) -> Any:
    """A new result with `function` applied to each leaf, in dataclasses too."""

    def map_leaf(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or not hasattr(leaf, "__dict__"):
            return function(leaf)
        mapped = copy.copy(leaf)
        vars(mapped).update(_map_result(function, vars(leaf)))
        return mapped

    return tree_map(map_leaf, result)
