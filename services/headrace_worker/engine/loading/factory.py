"""Builds the engine that `selection.py` chose. Only the paths that need torch import it."""

import logging
import os
from contextlib import ExitStack
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import msgspec

from headrace.messages import Card, MediaKind
from headrace.observability.diagnosis.workers import Setup
from headrace_worker.engine.interface import EngineConfig, LoadError, one_line
from headrace_worker.engine.loading.checkpoint import digest_of
from headrace_worker.engine.loading.host import free_memory, usable_cores
from headrace_worker.engine.loading.selection import Selection, Source
from headrace_worker.engine.loading.sizing import MB, pages_for, setup_of, weight_bytes
from headrace_worker.engine.loop import SPARE_CORES, EngineCore, EngineLoop
from headrace_worker.engine.media.embedder import Encoder, VisionEncoder
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.engine.paged.runner import PAGE, ModelRunner

if TYPE_CHECKING:
    from headrace_worker.engine.backends.torch.runner import TorchRunner

log = logging.getLogger(__name__)

_SHARE_OF_BUSY_CORES = 0.01  # that sending tokens may take from a model which computes on them all
_CACHED_BYTES, _CACHED_TOKENS = 384 * MB, 8192  # by default, a host's memory grows for old prefixes up to the larger


def load_engine(config: EngineConfig) -> EngineLoop:
    return _Factory(config).engine()


class _Factory:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._free_at_start = free_memory()
        self._chosen = Selection(config)
        self._weight_bytes = weight_bytes(self._chosen)

    def engine(self) -> EngineLoop:
        chosen, cores = self._chosen, usable_cores()
        card, core, setup = self._paged() if chosen.target.forward else self._windowed()
        takes_every_core = chosen.device == "cpu" and chosen.threads >= cores
        spare_cores = min(_SHARE_OF_BUSY_CORES * cores, SPARE_CORES) if takes_every_core else SPARE_CORES
        engine = EngineLoop(card, chosen.target.tokenizer, core, self._config.stream_hold_ms / 1000, spare_cores)
        engine.setup = msgspec.to_builtins(setup)
        return engine

    def _paged(self) -> tuple[Card, EngineCore, Setup]:
        chosen, target = self._chosen, self._chosen.target
        with ExitStack() as on_failure:
            runners, fingerprints = [], []
            encoders: dict[MediaKind, Encoder] = {}
            for source in chosen.sources:
                runner, fingerprint = self._runner(source, encoders if source is target else None)
                on_failure.callback(runner.close)
                runners.append(runner)
                fingerprints.append(fingerprint)
            page_bytes = sum(runner.page_bytes for runner in runners)
            pages = self._pages(page_bytes)
            try:
                for runner in runners:
                    runner.allocate(pages)
            except (MemoryError, OSError, RuntimeError) as error:
                size = pages * page_bytes // MB
                raise LoadError(
                    f"cannot make a KV cache of {size} MB ({one_line(error)}); lower --kv-cache-mb"
                ) from error
            card = self._card(target, "paged", min(chosen.context, pages * PAGE), fingerprints[0])
            log.info(
                "%s runs on %s (%s, threads: %d), with a context of %d tokens and a KV cache of %d (%d MB)",
                *(card.model, chosen.device, runners[0].name, chosen.threads),
                *(card.context, pages * PAGE, pages * page_bytes // MB),
            )
            grows = chosen.device == "cpu" and not self._config.kv_cache_mb
            cached = max(_CACHED_BYTES // page_bytes, _CACHED_TOKENS // PAGE) if grows else None
            core = PagedCore(
                runners[0], runners[1] if chosen.draft else None, self._config.step_tokens, cached, encoders
            )
            on_failure.pop_all()
        return card, core, self._setup(runners[0].name, pages, page_bytes, card)

    def _windowed(self) -> tuple[Card, EngineCore, Setup]:
        from headrace_worker.engine.windowed import Processed, WindowedCore, token_bytes

        target = self._chosen.target
        decoder = self._decoder(target)
        page_bytes = PAGE * token_bytes(decoder)
        room = PAGE * self._pages(page_bytes)
        card = self._card(target, "windowed", min(target.info.context, room), "")
        folder, trusted = target.checkpoint.folder, self._config.trust_remote_code
        media = Processed(folder, card, trust_remote_code=trusted) if card.vision or card.audio else None
        core = WindowedCore(card, decoder, room, media, self._config.batch_allow_vision)
        return card, core, self._setup("windowed", room // PAGE, page_bytes, card)

    def _runner(self, source: Source, encoders: dict[MediaKind, Encoder] | None) -> tuple[ModelRunner, str]:
        """Load a runner, with its fingerprint where equal bytes are promised. Its encoders join `encoders`."""
        vision, tower = source.info.vision, source.info.tower
        if source.forward == "kernels":
            from headrace_worker.engine.backends.cpu.runner import CpuRunner

            assert source.info.shape
            try:
                runner = CpuRunner(
                    source.info.shape,
                    source.checkpoint.weights,
                    eight_bit=self._chosen.eight_bit,
                    threads=self._chosen.threads,
                    cache_dir=self._chosen.cache_dir,
                )
                if vision and tower and encoders is not None:
                    encoders["image"] = VisionEncoder(vision, tower, runner.tower(tower))
            except LoadError as error:
                raise LoadError(f"cannot load {source.checkpoint.name}: {error}") from error
            # The shape counts too: its rotary frequencies come from torch, whose last bit may differ between hosts.
            seeing = (tower, version("pillow")) if tower else ()
            return runner, digest_of(source.checkpoint.revision, source.info.shape, runner.fingerprint, *seeing)[:16]
        from headrace_worker.engine.backends.torch.pretrained import PortableTower, decoder_of
        from headrace_worker.engine.backends.torch.runner import TorchRunner

        os.environ.setdefault("TRITON_CACHE_DIR", str(self._chosen.cache_dir / "triton"))
        decoder = self._decoder(source)
        if vision and tower:
            if encoders is not None:
                encoders["image"] = VisionEncoder(vision, tower, PortableTower(decoder))
            decoder = decoder_of(decoder)
        portable = TorchRunner(decoder)
        return with_kernels(portable) if portable.device.type == "cuda" else portable, ""

    def _decoder(self, source: Source) -> Any:
        from headrace_worker.engine.backends.torch.pretrained import load_decoder

        return load_decoder(
            source.checkpoint,
            self._chosen.device,
            threads=self._chosen.threads,
            trust_remote_code=self._config.trust_remote_code,
            with_media=bool(source.info.vision or source.info.audio),
        )

    def _pages(self, page_bytes: int) -> int:
        pages = pages_for(self._chosen, page_bytes, self._free_bytes())
        if pages < 2:
            advice = (
                "raise --kv-cache-mb" if self._config.kv_cache_mb else "free some memory, or choose a smaller model"
            )
            raise LoadError(f"the KV cache has no room for two pages of {page_bytes / MB:.1f} MB; {advice}")
        return pages

    def _free_bytes(self) -> int:
        if self._chosen.device == "cpu":  # weights that are mapped from a file still count as free memory
            return min(free_memory(), self._free_at_start - self._weight_bytes)
        from headrace_worker.engine.backends.torch.pretrained import free_device_memory

        free = free_device_memory(self._chosen.device)
        return min(free, free_memory()) if self._chosen.device == "mps" else free

    def _setup(self, path: str, pages: int, page_bytes: int, card: Card) -> Setup:
        return setup_of(self._chosen, path, self._weight_bytes, pages * page_bytes, pages * PAGE, card.fingerprint)

    def _card(self, source: Source, engine: str, context: int, fingerprint: str) -> Card:
        return Card(
            model=self._config.model,
            revision=source.checkpoint.revision,
            context=context,
            vocab_size=source.info.vocab_size,
            eos_tokens=source.info.eos_tokens,
            tokenizer=source.tokenizer.digest,
            engine=engine,
            fingerprint=fingerprint,
            vision=source.info.vision,
            audio=source.info.audio,
        )


def with_kernels(portable: "TorchRunner") -> ModelRunner:
    """Give a runner the Triton kernels, or return it as it is if they fail their check on its device."""
    try:
        # Triton may be missing, or lack the C compiler that it needs.
        from headrace_worker.engine.backends.cuda.runner import CudaRunner, check_kernels

        check_kernels(portable)
    except Exception as error:
        log.warning("the Triton kernels cannot be used (%s); using the slower portable path", one_line(error))
        return portable
    return CudaRunner(portable)
