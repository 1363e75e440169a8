"""Gives a decoder the fastest forward pass that works on its device."""

import logging
from typing import Any

from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.interface import one_line
from headrace_worker.engine.paged.runner import ModelRunner

log = logging.getLogger(__name__)


def runner_for(decoder: Any) -> ModelRunner:
    portable = TorchRunner(decoder)
    return with_kernels(portable) if portable.device.type == "cuda" else portable


def with_kernels(portable: TorchRunner) -> ModelRunner:
    try:
        # Triton may be missing, or lack the C compiler that it needs.
        from headrace_worker.engine.backends.cuda.check import check_kernels
        from headrace_worker.engine.backends.cuda.runner import CudaRunner

        check_kernels(portable)
    except Exception as error:
        log.warning("the Triton kernels cannot be used (%s); using the slower portable path", one_line(error))
        return portable
    return CudaRunner(portable)
