"""Builds the engine for an embedding or a reranking model."""

import logging

import numpy as np
import tokenizers
from msgspec.structs import replace
from tokenizers import normalizers

from headrace.messages import Card, ModelKind, PoolingConfig, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.disk_cache import digest_of
from headrace_worker.engine.interface import EngineConfig, LoadError, Passage, one_line
from headrace_worker.engine.loading.checkpoint import Checkpoint, naming
from headrace_worker.engine.loading.gpus import claim_gpu
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.loading.model_info import ModelInfo
from headrace_worker.engine.models.bert import plain_names
from headrace_worker.engine.pooling.engine import Network, PoolingEngine
from headrace_worker.engine.pooling.head import Head, Transform, normalize
from headrace_worker.engine.pooling.modules import dense_layer
from headrace_worker.engine.pooling.networks import on_kernels, on_torch
from headrace_worker.engine.pooling.plan import plan_pooler

log = logging.getLogger(__name__)


def load_pooler(config: EngineConfig, kind: ModelKind) -> PoolingEngine:
    name, scores, plan = config.model, kind == "rerank", plan_pooler(config, kind)
    info, modules, context = plan.info, plan.modules, plan.context
    checkpoint = locate(name, config.revision, plan.cache_dir)  # only now, so that a refusal has cost no download
    device = claim_gpu(plan.device, plan.cache_dir) if plan.device.startswith("cuda") else plan.device
    plan = plan._replace(checkpoint=checkpoint, device=device)
    with naming(name):
        network, code = on_kernels(plan) or (on_torch(plan, scores, config.trust_remote_code), "")
        # On torch a reranker's own head has already made its only state.
        head = Head(plan.modes, (_classifier(checkpoint, info) if code else ()) if scores else modules.transforms)
        dimensions, is_invariant = _try_out(network, head, info.vocab_size, context)
    if not is_invariant:
        log.warning("a vector may change after a crash, since its bits depend on the batch on this device")
    log.info("%s runs on %s (%s, threads: %d), for up to %d tokens", name, device, network.name, plan.threads, context)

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
