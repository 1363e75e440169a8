"""Runs a linear layer in the fastest way, among those that give the very bits of the plain kernel on this GPU."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.runtime.errors import OutOfResources

from headrace_worker.engine.backends.cuda import graphs
from headrace_worker.engine.backends.cuda.kernels import launch_options
from headrace_worker.engine.backends.cuda.kernels import linear as kernels
from headrace_worker.engine.interface import one_line

log = logging.getLogger(__name__)

_COMPARED = 1 << 18  # outputs; another order of summation may change only one in a thousand, once they are rounded
_MOST_TRIALS = 256
_BEYOND_CACHE = 200_000_000  # numbers; weights that are timed together must not fit in L2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    prefetch: int = 0


Method = Tile | None  # None is cuBLASLt, told not to split the depth
PLAIN = Tile(64, 32, 64, 4, 2)  # it divides every padded matrix, and fits every GPU
TILES = [
    *(Tile(16, 16, 512, 2, 4, 1024), Tile(16, 16, 256, 2, 6, 1024), Tile(16, 32, 512, 4, 4, 2048)),
    *(
        Tile(16, 32, 256, 4, 5, 1024),
        Tile(16, 32, 256, 4, 5),
        Tile(16, 32, 128, 4, 4, 256),
        Tile(16, 32, 64, 4, 5, 256),
    ),
    *(Tile(16, 64, 256, 4, 4, 512), Tile(16, 64, 128, 4, 4, 256), Tile(16, 64, 128, 4, 3)),
    *(Tile(32, 16, 256, 2, 5, 1024), Tile(32, 32, 256, 4, 5, 1024)),
    *(Tile(32, 64, 256, 4, 4, 512), Tile(32, 64, 128, 4, 4, 256)),
    *(Tile(64, 16, 256, 4, 5, 512), Tile(64, 32, 256, 4, 4, 1024), Tile(64, 32, 128, 4, 8, 1024)),
    *(Tile(64, 64, 128, 4, 6, 512), Tile(64, 64, 128, 4, 3, 256), Tile(64, 128, 64, 4, 4)),
    *(Tile(128, 32, 128, 4, 5), Tile(128, 64, 128, 4, 4), Tile(128, 64, 64, 4, 4)),
    *(Tile(128, 128, 64, 8, 5), Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 4)),
]


class Linear(NamedTuple):
    weight: Tensor  # [columns, depth], both multiples of PLAIN's
    bias: Tensor | None = None
    gated: bool = False  # its columns are gates and ups in turns, and SwiGLU makes half as many of them

    def kind(self, rows: int) -> str:
        """Names the products that share a method."""
        columns, depth = self.weight.shape
        return f"{rows}x{depth}x{columns}" + " biased" * (self.bias is not None) + " gated" * self.gated


def multiply(inputs: Tensor, linear: Linear, method: Method, outputs: Tensor | None = None) -> Tensor:
    (rows, depth), columns, options = inputs.shape, len(linear.weight), launch_options(inputs.device)
    outputs = inputs.new_empty(rows, columns // (1 + linear.gated)) if outputs is None else outputs
    if method:
        kernels.matmul[(cdiv(rows, method.rows) * (columns // method.columns),)](
            *(inputs, linear.weight, linear.bias, outputs, rows, columns, depth),
            *(method.rows, method.columns, method.depth, method.prefetch, linear.gated),
            num_warps=method.warps,
            num_stages=method.stages,
            **options,
        )
        return outputs
    product = inputs.new_empty(rows, columns) if linear.gated else outputs
    with _depth_unsplit():
        if linear.bias is None:
            torch.mm(inputs, linear.weight.T, out=product)
        else:
            torch.addmm(linear.bias, inputs, linear.weight.T, out=product)
    if linear.gated:
        block = min(columns & -columns, 2048)
        kernels.swiglu[(rows * columns // block,)](product, outputs, block, **options)
    return outputs


def candidates(rows: int, linear: Linear) -> list[Method]:
    columns, depth = linear.weight.shape
    dividing = (tile for tile in TILES if columns % tile.columns == depth % tile.depth == 0)
    return [None, *(tile for tile in dividing if min(rows / 8, 128) <= tile.rows <= max(2 * rows, 16))]


def fastest(rows: int, alike: Sequence[Linear], methods: Sequence[Method]) -> Method:
    """The fastest of these methods that runs here and has PLAIN's bits. `alike` has each layer's matrix of one kind."""
    first = alike[0]
    trials = min(cdiv(_COMPARED, rows * len(first.weight)), _MOST_TRIALS)
    generator = torch.Generator(first.weight.device).manual_seed(0)
    inputs = first.weight.new_empty(trials, rows, first.weight.shape[1]).normal_(generator=generator)
    expected = torch.stack([multiply(each, first, PLAIN) for each in inputs])
    found = torch.empty_like(expected)

    def is_exact(method: Method) -> bool:
        found.fill_(torch.nan)
        for each, outputs in zip(inputs, found, strict=True):
            multiply(each, first, method, outputs)
        return torch.equal(found, expected)

    def run(method: Method) -> None:
        for linear in alike[: cdiv(_BEYOND_CACHE, first.weight.numel())]:
            multiply(inputs[0], linear, method, found[0])

    seconds: dict[Method, float] = {}
    for method in methods:
        try:
            if is_exact(method):
                seconds[method] = graphs.seconds_of(partial(run, method)) if len(methods) > 1 else 0
        except OutOfResources:  # the tile is too large for this GPU's shared memory
            continue
        except Exception as error:
            log.warning("%s cannot run %s: %s", method or "cuBLASLt", first.kind(rows), one_line(error))
    return min(seconds, key=seconds.__getitem__, default=PLAIN)


@contextmanager
def _depth_unsplit() -> Iterator[None]:
    backend = torch.backends.cuda
    library, reduced = backend.preferred_blas_library(), backend.matmul.allow_bf16_reduced_precision_reduction
    try:
        backend.preferred_blas_library("cublaslt")
        backend.matmul.allow_bf16_reduced_precision_reduction = (False, False)  # the second is split-K
        yield
    finally:
        backend.matmul.allow_bf16_reduced_precision_reduction = reduced
        backend.preferred_blas_library(library)
