"""Builds the engine for an embedding or a reranking model."""

import logging
from pathlib import Path

import numpy as np
import tokenizers
from msgspec.structs import replace
from tokenizers import normalizers

from headrace.messages import Card, ModelKind, PoolingConfig, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.disk_cache import default_cache_dir, digest_of
from headrace_worker.engine.interface import EngineConfig, LoadError, Passage, one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint, naming, read_json
from headrace_worker.engine.loading.gpus import claim_gpu
from headrace_worker.engine.loading.host import detect_device, usable_cores
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.loading.model_info import ModelInfo, model_info_of
from headrace_worker.engine.models.bert import plain_names
from headrace_worker.engine.pooling.engine import Network, PoolingEngine
from headrace_worker.engine.pooling.head import Head, Transform, normalize
from headrace_worker.engine.pooling.modules import Modules, dense_layer
from headrace_worker.engine.pooling.networks import Wanted, on_kernels

log = logging.getLogger(__name__)

_ENCODERS = ("ForMaskedLM", "BertModel", "RobertaModel", "CamembertModel")  # how their classes' names end
_CLASSIFIER = "ForSequenceClassification"


def pooling_kind(config: EngineConfig) -> ModelKind | None:
    """Tell from its description whether `config.model` embeds or reranks. None if it does neither."""
    checkpoint = locate(config.model, config.revision, _cache_dir(config), with_weights=False)
    if _architecture(checkpoint).endswith(_CLASSIFIER):
        return "rerank"
    embeds = (checkpoint.folder / "modules.json").is_file() or _architecture(checkpoint).endswith(_ENCODERS)
    return "embedding" if embeds else None


def load_pooler(config: EngineConfig, kind: ModelKind) -> PoolingEngine:
    cache_dir, name, scores = _cache_dir(config), config.model, kind == "rerank"
    checkpoint = locate(name, config.revision, cache_dir, with_weights=False)
    with naming(name):
        _require_kind(checkpoint, scores)
        modules = Modules(checkpoint)
    info = model_info_of(checkpoint, (), trust_remote_code=config.trust_remote_code, cache_dir=cache_dir, pools=True)
    context = min(modules.longest or info.stated_limit or info.context, info.context)
    context = min(context, config.max_model_len or context)
    modes = modules.modes or (("lasttoken",) if info.causal else ("cls",) if scores else ("mean",))

    checkpoint = locate(name, config.revision, cache_dir)
    device = detect_device() if config.device == "auto" else config.device
    device = claim_gpu(device, cache_dir) if device.startswith("cuda") else device
    threads = config.threads or usable_cores()
    wanted = Wanted(checkpoint, info, modes, context, device, threads, config.weights, cache_dir)
    with naming(name):
        network, code = on_kernels(wanted) or (_on_torch(wanted, scores, config.trust_remote_code), "")
        # On torch a reranker's own head has already made its only state.
        head = Head(modes, (_classifier(checkpoint, info) if code else ()) if scores else modules.transforms)
        dimensions, is_invariant = _try_out(network, head, info.vocab_size, context)
    if not is_invariant:
        log.warning("a vector may change after a crash, since its bits depend on the batch on this device")
    log.info("%s runs on %s (%s, threads: %d), for up to %d tokens", name, device, network.name, threads, context)

    tokenizer = Tokenizer(_lowercased(info.vocabulary) if modules.lowercase else info.vocabulary)
    revision = checkpoint.revision if checkpoint.snapshot else digest_of(checkpoint.revision, modules.digest)
    card = Card(
        model=config.served_model_name or name,
        revision=revision,
        context=context,
        vocab_size=info.vocab_size,
        eos_tokens=(),
        tokenizer=tokenizer.digest,
        engine="pooling",
        fingerprint=digest_of(revision, info.shape, code)[:16] if code and is_invariant else "",
        kind=kind,
        pooling=PoolingConfig(
            dimensions=dimensions,
            normalized=normalize in head.transforms[-1:],
            prompts=modules.prompts,
            default_prompt=modules.default_prompt,
        ),
    )
    return PoolingEngine(card, tokenizer, network, head)


def _cache_dir(config: EngineConfig) -> Path:
    return (config.cache_dir or default_cache_dir()).expanduser()


def _architecture(checkpoint: Checkpoint) -> str:
    return str((read_json(checkpoint.folder / "config.json").get("architectures") or ["model of no stated class"])[0])


def _require_kind(checkpoint: Checkpoint, scores: bool) -> None:
    architecture = _architecture(checkpoint)
    if scores and not architecture.endswith(_CLASSIFIER):
        raise LoadError(f"it is a {architecture}, and a reranker must be a cross-encoder (a class {_CLASSIFIER})")
    if not scores and architecture.endswith(_CLASSIFIER):
        raise LoadError(f"it is a {architecture}, which scores pairs and makes no vectors; give it as --rerank-model")
    config = read_json(checkpoint.folder / "config.json")
    if scores and (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise LoadError(f"it is a classifier with {labels} labels, and a reranker has one score")


def _on_torch(wanted: Wanted, scores: bool, trusted: bool) -> Network:
    from headrace_worker.engine.backends.torch.device import open_device
    from headrace_worker.engine.backends.torch.encoder import TorchEncoder

    device, types = open_device(wanted.device, wanted.threads), wanted.info.takes_types
    return TorchEncoder(wanted.checkpoint, device, scores=scores, takes_types=types, trust_remote_code=trusted)


def _classifier(checkpoint: Checkpoint, info: ModelInfo) -> list[Transform]:
    """Read the layers that make a reranker's logit of one state: a decoder's, RoBERTa's or BERT's."""
    files, shape = plain_names(checkpoint.tensors()), info.encoder or info.shape
    assert shape
    if info.shape:
        return [dense_layer(files, "score", 1, shape.hidden)]
    is_roberta = "classifier.out_proj.weight" in files
    first, last = ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    return [dense_layer(files, first, shape.hidden, shape.hidden, "Tanh"), dense_layer(files, last, 1, shape.hidden)]


def _try_out(network: Network, head: Head, vocab_size: int, context: int) -> tuple[int, bool]:
    """Return the size of a vector, and whether one has the same bits alone and among others."""
    tokens = np.random.default_rng(0).integers(vocab_size, size=min(context, 40)).tolist()
    try:
        alone = head(network.states([Passage(tokens)])[0])
        among = head(network.states([Passage(tokens[::-2]), Passage(tokens), Passage(tokens[3::3] or tokens)])[1])
    except Exception as error:
        raise LoadError(f"a trial passage failed: {one_line(error)}") from error
    return len(alone), np.array_equal(alone, among)


def _lowercased(vocabulary: Vocabulary) -> Vocabulary:
    backend = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return replace(vocabulary, tokenizer_json=backend.to_str())
