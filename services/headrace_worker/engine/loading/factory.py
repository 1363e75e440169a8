"""Builds the engine that `selection.py` chose. Only the paths that need torch import it."""

import logging
import os
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import msgspec

from headrace.messages import Card, MediaKind
from headrace.observability.diagnosis.setup import Setup
from headrace_worker.engine.interface import Engine, EngineConfig, LoadError, one_line
from headrace_worker.engine.loading.cache import digest_of
from headrace_worker.engine.loading.host import free_memory
from headrace_worker.engine.loading.selection import Selection, Source
from headrace_worker.engine.loading.sizing import MB, pages_for, setup_of, weight_bytes
from headrace_worker.engine.loop import ThreadedEngine
from headrace_worker.engine.media.embedder import Encoder
from headrace_worker.engine.paged.engine import PagedEngine
from headrace_worker.engine.paged.runner import PAGE, ModelRunner

log = logging.getLogger(__name__)

_CACHED_BYTES, _CACHED_TOKENS = 384 * MB, 8192  # by default, a host's memory grows for old prefixes up to the larger


def load_engine(config: EngineConfig) -> Engine:
    engine, setup = _Factory(config).engine()
    engine.hold_seconds = config.stream_hold_ms / 1000
    engine.setup = msgspec.to_builtins(setup)
    return engine


class _Factory:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._free_at_start = free_memory()
        self._chosen = Selection(config)
        self._weight_bytes = weight_bytes(self._chosen)

    def engine(self) -> tuple[ThreadedEngine, Setup]:
        return self._paged() if self._chosen.target.forward else self._windowed()

    def _paged(self) -> tuple[ThreadedEngine, Setup]:
        chosen, target = self._chosen, self._chosen.target
        with ExitStack() as on_failure:
            models, fingerprints = [], []
            encoders: dict[MediaKind, Encoder] = {}
            for source in chosen.sources:
                model, fingerprint = self._model(source, encoders if source is target else None)
                on_failure.callback(model.close)
                models.append(model)
                fingerprints.append(fingerprint)
            page_bytes = sum(model.page_bytes for model in models)
            pages = self._pages(page_bytes)
            try:
                for model in models:
                    model.allocate(pages)
            except (MemoryError, OSError, RuntimeError) as error:
                size = pages * page_bytes // MB
                raise LoadError(
                    f"cannot make a KV cache of {size} MB ({one_line(error)}); lower --kv-cache-mb"
                ) from error
            card = self._card(target, "paged", min(chosen.context, pages * PAGE), fingerprints[0])
            log.info(
                "%s runs on %s (%s, threads: %d), with a context of %d tokens and a KV cache of %d (%d MB)",
                *(card.model, self._chosen.device, models[0].name, self._chosen.threads),
                *(card.context, pages * PAGE, pages * page_bytes // MB),
            )
            grows = self._chosen.device == "cpu" and not self._config.kv_cache_mb
            cached = max(_CACHED_BYTES // page_bytes, _CACHED_TOKENS // PAGE) if grows else None
            engine = PagedEngine(
                *(card, target.tokenizer, models[0], models[1] if chosen.draft else None, self._config.step_tokens),
                cached,
                encoders=encoders,
            )
            on_failure.pop_all()
        return engine, self._setup(models[0].name, pages, page_bytes, card)

    def _windowed(self) -> tuple[ThreadedEngine, Setup]:
        from headrace_worker.engine.windowed import WindowedEngine, token_bytes

        target = self._chosen.target
        decoder = self._decoder(target)
        page_bytes = PAGE * token_bytes(decoder)
        room = PAGE * self._pages(page_bytes)
        card = self._card(target, "windowed", min(target.info.context, room), "")
        media = None
        if card.vision or card.audio:
            from headrace_worker.engine.media.processed import Processed

            media = Processed(target.checkpoint.folder, card, trust_remote_code=self._config.trust_remote_code)
        engine = WindowedEngine(card, target.tokenizer, decoder, room, media, self._config.batch_allow_vision)
        return engine, self._setup("windowed", room // PAGE, page_bytes, card)

    def _model(self, source: Source, encoders: dict[MediaKind, Encoder] | None) -> tuple[ModelRunner, str]:
        """With the fingerprint of its bytes, where those are promised. It adds its own to `encoders`."""
        vision, tower = source.info.vision, source.info.tower
        if tower:
            from headrace_worker.engine.media.vision import VisionEncoder  # it needs the media extra
        if source.forward == "kernels":
            from headrace_worker.engine.backends.cpu.runner import CpuRunner

            assert source.info.shape
            try:
                model = CpuRunner(
                    source.info.shape,
                    source.checkpoint.weights,
                    eight_bit=self._chosen.eight_bit,
                    threads=self._chosen.threads,
                    cache_dir=self._chosen.cache_dir,
                )
                if vision and tower and encoders is not None:
                    encoders["image"] = VisionEncoder(vision, tower, model.tower(tower))
            except LoadError as error:
                raise LoadError(f"cannot load {source.checkpoint.name}: {error}") from error
            # The shape counts too: its rotary frequencies come from torch, whose last bit may differ between hosts.
            seeing = (tower, version("pillow")) if tower else ()
            return model, digest_of(source.checkpoint.revision, source.info.shape, model.fingerprint, *seeing)[:16]
        from headrace_worker.engine.backends.cuda.choice import model_for

        os.environ.setdefault("TRITON_CACHE_DIR", str(self._chosen.cache_dir / "triton"))
        decoder = self._decoder(source)
        if vision and tower:
            from headrace_worker.engine.backends.torch.tower import PortableTower, decoder_of

            if encoders is not None:
                encoders["image"] = VisionEncoder(vision, tower, PortableTower(decoder))
            decoder = decoder_of(decoder)
        return model_for(decoder), ""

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
        from headrace_worker.engine.backends.torch.device import free_device_memory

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
