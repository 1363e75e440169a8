"""Builds the engine that `selection.py` chose."""

import logging
from contextlib import ExitStack

import msgspec
from msgspec.structs import replace

from headrace.messages import Card, MediaKind
from headrace.observability.diagnosis.workers import Setup
from headrace_worker.engine.interface import CUDA_BATCH_SIZE, EngineConfig, LoadError, one_line
from headrace_worker.engine.loading.gpus import claim_gpu
from headrace_worker.engine.loading.host import free_memory, usable_cores
from headrace_worker.engine.loading.runners import fingerprint_of, load_model, transformers_model
from headrace_worker.engine.loading.selection import Selection, Source
from headrace_worker.engine.loading.sizing import MB, pages_for, setup_of, weight_bytes
from headrace_worker.engine.loop import SPARE_CORES, EngineCore, EngineLoop
from headrace_worker.engine.media.embedder import Encoder, VisionEncoder
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.speculation import Draft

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
        if self._chosen.on_cuda:
            self._chosen.device = claim_gpu(self._chosen.device, self._chosen.cache_dir)
        self._weight_bytes = weight_bytes(self._chosen)

    def engine(self) -> EngineLoop:
        chosen, cores = self._chosen, usable_cores()
        card, core, setup = self._paged() if chosen.target.forward else self._windowed()
        takes_every_core = chosen.device == "cpu" and chosen.threads >= cores
        spare_cores = min(_SHARE_OF_BUSY_CORES * cores, SPARE_CORES) if takes_every_core else SPARE_CORES
        engine = EngineLoop(card, chosen.target.tokenizer, core, self._config.stream_hold_ms / 1000, spare_cores)
        engine.setup = msgspec.to_builtins(setup)
        if chosen.on_cuda and chosen.target.forward:
            engine.batch_size = CUDA_BATCH_SIZE
        return engine

    def _paged(self) -> tuple[Card, EngineCore, Setup]:
        chosen, target = self._chosen, self._chosen.target
        with ExitStack() as on_failure:
            models = []
            for source in chosen.sources:
                models.append(load_model(chosen, source))
                on_failure.callback(models[-1].runner.close)
            model, runners = models[0], [it.runner for it in models]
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
            proof, *_ = [it.prove() for it in models]
            if proof.reason:
                log.warning("an answer may change after a crash, since %s", proof.reason)
            card = self._card(target, "paged", min(chosen.context, pages * PAGE), fingerprint_of(target, proof))
            log.info(
                "%s runs on %s (%s, threads: %d), with a context of %d tokens and a KV cache of %d (%d MB)",
                *(card.model, chosen.device, runners[0].name, chosen.threads),
                *(card.context, pages * PAGE, pages * page_bytes // MB),
            )
            grows = chosen.device == "cpu" and not self._config.kv_cache_mb
            cached = max(_CACHED_BYTES // page_bytes, _CACHED_TOKENS // PAGE) if grows else None
            encoders: dict[MediaKind, Encoder] = {}
            if target.info.vision and target.tower and model.tower:
                encoders["image"] = VisionEncoder(target.info.vision, target.tower, model.tower)
            draft = Draft(runners[1], min(it.info.vocab_size for it in chosen.sources)) if chosen.draft else None
            core = PagedCore(runners[0], draft, self._config.step_tokens, cached, encoders)
            on_failure.pop_all()
        setup = self._setup(model.runner.name, pages, page_bytes)
        slower = "; ".join(filter(None, [setup.fallback_reason, model.fallback_reason, proof.fallback_reason]))
        found = {"fallback_reason": slower, "fingerprint": card.fingerprint, "no_fingerprint_reason": proof.reason}
        return card, core, replace(setup, **found)

    def _windowed(self) -> tuple[Card, EngineCore, Setup]:
        from headrace_worker.engine.windowed import Processed, WindowedCore, token_bytes

        target = self._chosen.target
        decoder = transformers_model(self._chosen, target)
        page_bytes = PAGE * token_bytes(decoder)
        room = PAGE * self._pages(page_bytes)
        card = self._card(target, "windowed", min(self._chosen.context, room), "")
        folder, trusted = target.checkpoint.folder, self._config.trust_remote_code
        media = Processed(folder, card, trust_remote_code=trusted) if card.vision or card.audio else None
        core = WindowedCore(card, decoder, room, media, self._config.batch_allow_vision)
        return card, core, self._setup("windowed", room // PAGE, page_bytes)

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

    def _setup(self, path: str, pages: int, page_bytes: int) -> Setup:
        return setup_of(self._chosen, path, self._weight_bytes, pages * page_bytes, pages * PAGE)

    def _card(self, source: Source, engine: str, context: int, fingerprint: str) -> Card:
        return Card(
            model=self._config.served_model_name or self._config.model,
            # Workers with different templates cannot run one another's jobs, so they must not share lanes.
            revision=source.checkpoint.revision + (f"-{source.tokenizer.digest}" if self._config.chat_template else ""),
            context=context,
            vocab_size=source.info.vocab_size,
            eos_tokens=source.info.eos_tokens,
            sampling_defaults=source.info.sampling_defaults,
            tokenizer=source.tokenizer.digest,
            engine=engine,
            fingerprint=fingerprint,
            vision=source.info.vision,
            audio=source.info.audio,
        )
