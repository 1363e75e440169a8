"""CUDA graphs with no GPU: records what a step launches, and replays that on whatever its tensors hold by then.

As in a graph, no Python runs again, so every address, size and number is frozen. Reading on the host is an error.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from headrace_worker.engine.backends.cuda import graphs

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_HOST_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "_unique2"}


def record_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "new_pool", lambda: None)
    monkeypatch.setattr(graphs, "capture", _capture)


def _capture(work, pool=None):
    launches, run = [], InterpretedFunction.run

    def launch(kernel, *arguments, **keywords):
        launches.append(lambda: run(kernel, *arguments, **keywords))  # and as in a capture, it does not run now

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            masks = operation.overloadpacket.__name__.startswith("index") and any(
                isinstance(it, torch.Tensor) and it.dtype == torch.bool for it in tree_leaves(arguments[1:2])
            )
            if masks or operation.overloadpacket.__name__ in _HOST_OPS:
                raise RuntimeError(f"{operation} needs the host")
            made = operation(*arguments, **keywords or {})
            launches.append(lambda: _again(operation, arguments, keywords or {}, made))
            return made

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if getattr(function, "__name__", "") in _READS:
                raise RuntimeError(f"{function.__name__} reads on the host")
            return function(*arguments, **keywords or {})

    with pytest.MonkeyPatch.context() as patch, Reads(), Operations():
        patch.setattr(InterpretedFunction, "run", launch)
        work()

    @torch.inference_mode()
    def replay():
        with _disable_current_modes():
            for each in launches:
                each()

    return replay


def _again(operation, arguments, keywords, made):
    for old, new in zip(tree_leaves(made), tree_leaves(operation(*arguments, **keywords)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)
