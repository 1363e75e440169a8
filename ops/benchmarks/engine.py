"""Output tokens a second of the paged engine's core, beside transformers' continuous batching.

    PYTHONPATH=services python ops/benchmarks/engine.py --shape qwen3-8b

It needs torch and transformers alone: the weights are random, and nothing is downloaded. It drives the scheduler, the
forward pass and the draw, without detokenizing. On CUDA that is the native pass, and elsewhere the portable one.
"""

import argparse
import gc
import logging
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.utils import WorkloadHints

from headrace_worker.engine.backends.torch.device import precision, release_memory
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.disk_cache import default_cache_dir
from headrace_worker.engine.loading.inspection.family import llama_shape
from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.runner import PAGE, Span
from headrace_worker.engine.paged.scheduler import Scheduler
from headrace_worker.engine.paged.state import SequenceState
from headrace_worker.engine.sampling.draw import Draw, key_for

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
SHAPES = {
    "tiny": ("llama", (64, 128, 2, 4, 2, 16, 512)),
    "smollm2-135m": ("llama", (576, 1536, 30, 9, 3, 64, 49152)),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936)),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8, 128, 151936)),
}
TEMPERATURE = 0.7
THEIR_PAGE = 256

# Takes prompts, and returns how many tokens it generated.
Generate = Callable[[list[list[int]]], int]


@contextmanager
def headrace(decoder: Any, options: argparse.Namespace) -> Iterator[tuple[str, Generate]]:
    def generate(prompts: list[list[int]]) -> int:
        scheduler = Scheduler(PagePool(model.pages), model.step_tokens)
        for prompt in prompts:
            scheduler.add(SequenceState(list(prompt)))
        made = 0
        while scheduler.sequences:
            plan = scheduler.plan()
            for copy in plan.copies:
                model.copy_page(*copy)
            spans, level = [], []
            for sequence, count in plan.counts.items():
                start, end = sequence.computed, sequence.computed + count
                spans.append(
                    Span(
                        sequence.rank[1],
                        sequence.tokens[start:end],
                        start,
                        sequence.pages,
                        int(end == len(sequence.tokens)),
                    )
                )
                level += [sequence] * spans[-1].outputs
                scheduler.advance(sequence, count)
            step = model.launch(spans)
            draws = [Draw(key_for(it.rank[1], 0, 0, it.computed), TEMPERATURE) for it in level]
            step.sample([(output, draw, None) for output, draw in enumerate(draws)])
            for sequence, (token, _) in zip(level, step.collect(), strict=True):
                sequence.tokens.append(token)
                made += 1
                if len(sequence.tokens) == options.prompt + options.output:
                    scheduler.remove(sequence)
        return made

    with closing(runner_of(decoder, cache_tokens(options) // PAGE)) as model:
        yield f"Headrace ({model.name})", generate


def runner_of(decoder: Any, pages: int) -> Any:
    if decoder.device.type != "cuda":
        (portable := TorchRunner(decoder)).allocate(pages)
        return portable
    from headrace_worker.engine.backends.cuda.load import native_runner, prove

    class Parameters(dict):
        def read(self, name, *shape):
            return self[name]

    tensors = Parameters({name.removeprefix("model."): it for name, it in decoder.state_dict().items()})
    context = decoder.config.max_position_embeddings
    native = native_runner(llama_shape(decoder.config), tensors, decoder.device, context, None, default_cache_dir())
    native.allocate(pages)
    prove(native)
    return native


@contextmanager
def continuous_batching(decoder: Any, options: argparse.Namespace) -> Iterator[tuple[str, Generate]]:
    sampling = transformers.GenerationConfig(
        max_new_tokens=options.output, do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(num_blocks=2 * cache_tokens(options) // THEIR_PAGE)
    hints = WorkloadHints(options.prompt, options.output, max(options.sequences))

    def generate(prompts: list[list[int]]) -> int:
        waiting, made = set(manager.add_requests(prompts, max_new_tokens=options.output)), 0
        while waiting and manager.is_running():
            if (result := manager.get_result(timeout=1)) and result.is_finished():
                waiting.remove(result.request_id)
                made += len(result.generated_tokens)
        return made

    # One manager for all rounds: `generate_batch` would count starting and stopping it against transformers.
    with decoder.continuous_batching_context_manager(
        sampling, continuous_batching_config=batching, workload_hints=hints
    ) as manager:
        yield f"transformers ({options.attention})", generate


def cache_tokens(options: argparse.Namespace) -> int:
    return int(max(options.sequences) * (options.prompt + options.output + THEIR_PAGE))


def random_decoder(options: argparse.Namespace, attention: str) -> Any:
    architecture, sizes = SHAPES[options.shape]
    config = transformers.AutoConfig.for_model(
        architecture, max_position_embeddings=options.prompt + options.output, **dict(zip(SIZES, sizes, strict=True))
    )
    with torch.device(options.device) as device:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=precision(device), attn_implementation=attention
        ).eval()


def rate(generate: Generate, sequences: int, vocab_size: int, options: argparse.Namespace) -> float:
    """The median, after one untimed round. Each round has new prompts, so that no prefix cache helps."""
    chance, rates = random.Random(sequences), []
    for _ in range(options.rounds + 1):
        prompts = [chance.choices(range(vocab_size), k=options.prompt) for _ in range(sequences)]
        start = time.perf_counter()
        made = generate(prompts)
        rates.append(made / (time.perf_counter() - start))
        if made != sequences * options.output:
            raise SystemExit(f"{made} tokens were generated, where {sequences * options.output} were asked for")
    return statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 128], help="one column for each")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--output", type=int, default=128, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--attention", default="sdpa", help="transformers' own, such as flash_attention_2")
    options = parser.parse_args()
    logging.basicConfig()
    device = torch.device(options.device)
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    )
    print(f"{options.shape} on {hardware}; torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| sequences |", " | ".join(map(str, options.sequences)), "|\n" + "|---" * (len(options.sequences) + 1) + "|")
    for contender, attention in ((headrace, "sdpa"), (continuous_batching, options.attention)):
        with contender(random_decoder(options, attention), options) as (name, generate):
            rates = [rate(generate, count, SHAPES[options.shape][1][-1], options) for count in options.sequences]
        print(f"| {name} |", " | ".join(f"{figure:.1f}" for figure in rates), "|", flush=True)
        del generate
        gc.collect()
        release_memory(device)


if __name__ == "__main__":
    main()
