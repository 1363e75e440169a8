"""Chooses a device, an engine and a forward pass for a model. It needs the model's description, not its weights."""

import logging
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.tokenizer import Tokenizer
from headrace_worker.engine.chat_template import with_template
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.interface import QUANTIZED, EngineConfig, LoadError
from headrace_worker.engine.loading.checkpoint import Checkpoint, naming
from headrace_worker.engine.loading.host import detect_device, usable_cores
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.loading.model_info import NO_AUDIO_ENCODER, NO_TOWER, ForwardPass, ModelInfo, model_info_of
from headrace_worker.engine.models.config import VisionShape
from headrace_worker.engine.models.precision import Precision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One model, the target or its draft, and the forward pass that was chosen for it."""

    checkpoint: Checkpoint
    info: ModelInfo
    tokenizer: Tokenizer
    forward: ForwardPass | None  # the best one that passed the parity check; with none, the engine is windowed
    fallback_reason: str  # why that is not the device's fastest
    parameters: Counter[int]  # by the bits that the checkpoint has them in
    precision: Precision  # on the CPU kernels

    @property
    def tower(self) -> VisionShape | None:
        """The vision tower that the paged engine is to run."""
        return self.info.tower if self.info.vision else None


class Selection:
    """The choices made for an EngineConfig. Raises LoadError for what cannot run as it was asked for."""

    def __init__(self, config: EngineConfig, *, with_weights: bool = True) -> None:
        self.config = config
        self.cache_dir = (config.cache_dir or default_cache_dir()).expanduser()
        self.threads = config.threads or usable_cores()
        self._quantized = QUANTIZED.get(config.weights)  # the bits that were asked for, if fewer than 16
        self.device = config.device
        if self.device == "auto":
            self.device = "cpu" if self._quantized else detect_device()
        self.on_cuda = self.device.startswith("cuda")
        self._with_weights = with_weights
        self.target = self._source(config.model, config.revision)
        self.draft: Source | None = None
        if not self.target.forward:
            self._allow_windowed()
        elif config.draft_model:
            try:
                self.draft = self._source(config.draft_model, None)
            except LoadError as error:
                raise LoadError(f"--draft-model: {error}") from error
            _check_draft(self.draft, self.target)
        self.sources = [self.target, self.draft] if self.draft else [self.target]
        if (asked := config.max_model_len or 0) > (longest := min(it.info.context for it in self.sources)):
            raise LoadError(f"--max-model-len is {asked}, but {config.model} here takes {longest} tokens; lower it")
        self.context = asked or longest

    def _allow_windowed(self) -> None:
        config = self.config
        if config.engine == "windowed":
            if config.draft_model:
                raise LoadError("the windowed engine cannot use a draft model; leave out --draft-model or --engine")
            return
        why = f"the paged engine cannot run {config.model}: {self.target.info.unsupported_reasons['portable']}"
        if config.engine == "paged":
            raise LoadError(f"{why}; use --engine auto")
        if config.draft_model:
            raise LoadError(f"{why}; no other engine can use a draft model, so leave out --draft-model")
        log.warning("%s; using the windowed engine", why)

    def _source(self, name: str, revision: str | None) -> Source:
        config, fallback_reason = self.config, ""
        # For CUDA too the CPU kernels are put to the check, which shows that its LlamaShape describes the model.
        passes: tuple[ForwardPass, ...] = ("portable",) if self.device == "mps" else ("kernels", "portable")
        if config.engine == "windowed":
            passes, fallback_reason = (), "--engine is windowed"
        if self._quantized and (self.on_cuda or "kernels" not in passes):
            raise LoadError(f"{self._quantized}-bit weights need the paged engine on the CPU; leave out --weights")
        if "kernels" in passes:
            try:
                kernels_name()
            except LoadError as lack:  # kept out of the model info, since unlike hosts may share its cache
                if bits := self._quantized:
                    raise LoadError(f"{bits}-bit weights cannot run here: {lack}; leave out --weights") from lack
                log.warning("%s; using the slower portable path", lack)
                passes, fallback_reason = ("portable",), str(lack)
        checkpoint = locate(name, revision, self.cache_dir, with_weights=False)
        info = model_info_of(checkpoint, passes, trust_remote_code=config.trust_remote_code, cache_dir=self.cache_dir)
        info = replace(info, vocabulary=with_template(info.vocabulary, config.chat_template))
        if info.vision and not info.tower and passes:
            if config.engine == "paged":
                info = replace(info, vision=None, vision_off_reason=f"{NO_TOWER}, so only --engine windowed runs that")
            else:
                info = replace(info, unsupported_reasons=dict.fromkeys(passes, NO_TOWER))
        if info.audio and passes:
            if config.engine == "paged":
                info = replace(info, audio=None, audio_off_reason=NO_AUDIO_ENCODER)
            else:
                info = replace(info, unsupported_reasons=dict.fromkeys(passes, NO_AUDIO_ENCODER))
        if info.audio_off_reason:
            log.warning("%s will get transcripts in place of recordings: %s", name, info.audio_off_reason)
        if info.vision_off_reason:
            log.warning("%s will take no pictures: %s", name, info.vision_off_reason)
        if reason := info.unsupported_reasons.get("kernels"):
            if bits := self._quantized:
                raise LoadError(
                    f"{bits}-bit weights need the CPU kernels, which cannot run {name}: {reason}; leave out --weights"
                )
            log.info("our own kernels cannot run %s: %s", name, reason)
        forward = next((forward for forward in passes if forward not in info.unsupported_reasons), None)
        if forward != "kernels":
            fallback_reason = info.unsupported_reasons.get("portable") or reason or fallback_reason
        if self._with_weights:  # only now, so that a model which is refused has cost no download
            checkpoint = locate(name, revision, self.cache_dir)
        with naming(name):  # from the headers alone, so that a forecast refuses what a worker would
            tensors = checkpoint.tensors()
            if info.shape and forward == "kernels":
                tensors.require(info.shape)
        parameters = checkpoint.parameters()
        precision = Precision.of(config.weights, parameters)
        return Source(checkpoint, info, Tokenizer(info.vocabulary), forward, fallback_reason, parameters, precision)


def kernels_name(bits: int = 0) -> str:
    """Name the CPU kernels for this processor. Raises LoadError where it has none."""
    from headrace_worker.engine.backends.cpu.kernels.target import targets

    return f"CPU kernels, {targets()[0].name}" + (f", {bits}-bit weights" if bits else "")


def _check_draft(draft: Source, target: Source) -> None:
    """Raise LoadError unless this model can draft for the target.

    Their vocabularies may differ in size, since models pad them beyond the tokenizer's.
    """
    name, other = draft.checkpoint.name, target.checkpoint.name
    if draft.tokenizer.backend.get_vocab() != target.tokenizer.backend.get_vocab():
        raise LoadError(f"the draft model {name} has another tokenizer than {other}; choose one of the same family")
    if not draft.forward:
        raise LoadError(
            f"the paged engine cannot run the draft model {name}: {draft.info.unsupported_reasons['portable']}"
        )
