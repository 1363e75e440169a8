"""Loads one model onto the fastest runner that works on its device. Only the paths that need torch import it."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

from headrace_worker.engine.disk_cache import digest_of
from headrace_worker.engine.interface import LoadError, one_line
from headrace_worker.engine.loading.selection import Selection, Source
from headrace_worker.engine.media.embedder import Encoding
from headrace_worker.engine.paged.runner import ModelRunner, Proof
from headrace_worker.engine.sampling.draw import Floats

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    runner: ModelRunner
    tower: Callable[[Floats], Encoding] | None = None
    prove: Callable[[], Proof] = Proof  # to be called once the runner has its pages
    fallback_reason: str = ""  # why it is not on the path that was selected


def load_model(chosen: Selection, source: Source) -> LoadedModel:
    if chosen.on_cuda:
        return _on_cuda(chosen, source)
    return _on_cpu_kernels(chosen, source) if source.forward == "kernels" else _portable(chosen, source)


def fingerprint_of(source: Source, proof: Proof) -> str:
    """Digest all that decides an answer's bytes. Empty where equal bytes are not promised."""
    # The shape counts too: its rotary frequencies come from torch, whose last bit may differ between hosts.
    seeing = (source.info.tower, version("pillow")) if source.info.tower else ()
    whole = digest_of(source.checkpoint.revision, source.info.shape, proof.fingerprint, *seeing)[:16]
    return whole if proof.fingerprint else ""


def transformers_model(chosen: Selection, source: Source) -> Any:
    from headrace_worker.engine.backends.torch.device import open_device
    from headrace_worker.engine.backends.torch.pretrained import load_decoder

    return load_decoder(
        source.checkpoint,
        open_device(chosen.device, chosen.threads),
        trust_remote_code=chosen.config.trust_remote_code,
        with_media=bool(source.info.vision or source.info.audio),
    )


def _on_cpu_kernels(chosen: Selection, source: Source) -> LoadedModel:
    from headrace_worker.engine.backends.cpu.runner import CpuRunner

    shape = source.info.shape
    assert shape
    with _naming(source):
        files = source.checkpoint.tensors()
        runner = CpuRunner(shape, files, precision=source.precision, threads=chosen.threads, cache_dir=chosen.cache_dir)
        tower = runner.tower(source.tower) if source.tower else None
    return LoadedModel(runner, tower, partial(Proof, runner.fingerprint))


def _portable(chosen: Selection, source: Source) -> LoadedModel:
    from headrace_worker.engine.backends.torch.pretrained import PortableTower, decoder_of
    from headrace_worker.engine.backends.torch.runner import TorchRunner

    model = transformers_model(chosen, source)
    if source.tower:
        return LoadedModel(TorchRunner(decoder_of(model)), PortableTower(model))
    return LoadedModel(TorchRunner(model))


def _on_cuda(chosen: Selection, source: Source) -> LoadedModel:
    """Try the native pass, then transformers' modules around our attention, and last the portable path.

    Whatever fails leaves the next: Triton may be missing, lack its C compiler, or get a kernel wrong on this GPU.
    """
    from headrace_worker.engine.backends.torch.runner import TorchRunner

    os.environ.setdefault("TRITON_CACHE_DIR", str(chosen.cache_dir / "triton"))
    reason = ""
    if source.forward == "kernels":
        try:
            return _native(chosen, source)
        except LoadError:
            raise
        except Exception as error:
            reason = f"the native pass failed at load ({one_line(error)})"
            log.warning("%s; using transformers' modules, which are slower", reason)
        gc.collect()  # its weights must leave the device before the next copy comes
    portable = _portable(chosen, source)
    assert isinstance(portable.runner, TorchRunner)
    try:
        from headrace_worker.engine.backends.cuda.load import decoder_runner, prove

        runner = decoder_runner(portable.runner, chosen.context, chosen.config.step_tokens, bool(portable.tower))
    except Exception as error:
        reason = f"the Triton kernels cannot be used ({one_line(error)})"
        log.warning("%s; using the slower portable path", reason)
        return portable._replace(prove=partial(Proof, reason="it is on the portable path"), fallback_reason=reason)
    return LoadedModel(runner, portable.tower, partial(prove, runner), reason)


def _native(chosen: Selection, source: Source) -> LoadedModel:
    from headrace_worker.engine.backends.cuda.load import native_runner, prove
    from headrace_worker.engine.backends.cuda.weights import CheckpointTensors
    from headrace_worker.engine.backends.torch.device import open_device
    from headrace_worker.engine.backends.torch.pretrained import load_tower

    shape, device = source.info.shape, open_device(chosen.device, chosen.threads)
    assert shape
    with _naming(source):
        tensors = CheckpointTensors(source.checkpoint.tensors().named)
        runner = native_runner(shape, tensors, device, chosen.context, chosen.config.step_tokens, chosen.cache_dir)
        tower = load_tower(source.checkpoint, device) if source.tower else None
    return LoadedModel(runner, tower, partial(prove, runner, with_tower=bool(tower)))


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"cannot load {source.checkpoint.name}: {error}") from error
