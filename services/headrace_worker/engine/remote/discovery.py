"""Finds out what the upstream server is, and whether a tokenizer that is at hand is the one that it uses."""

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub

from headrace.messages import Card, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.chat_template import with_template
from headrace_worker.engine.disk_cache import digest_of
from headrace_worker.engine.interface import EngineConfig, LoadError, one_line
from headrace_worker.engine.models.generation_config import GENERATION_CONFIG, sampling_defaults
from headrace_worker.engine.remote import stand_in
from headrace_worker.engine.remote.dialects import DIALECTS, GENERIC, Dialect, Json
from headrace_worker.engine.remote.server import CHAT, COMPLETIONS, Busy, Counts, Failure, Refused, Server
from headrace_worker.engine.remote.traffic import wait_after

log = logging.getLogger(__name__)

T = TypeVar("T")

TEMPLATE_NEEDS_TOKENIZER = "--chat-template needs the model's tokenizer; name it with --upstream-tokenizer"
_TOKENIZER, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_UNSTATED_CONTEXT = 32_768
# Tokenizers differ in how they cut up digits, spaces and other scripts.
_SPECIMEN = "Tokenizers split 1234567 oddly:\n\n    x_y = f(ü)\tПривет, 世界 🙂 headrace"
_TOOL = {
    "type": "function",
    "function": {"name": "now", "description": "Tell the time.", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class Upstream:
    card: Card
    tokenizer: Tokenizer
    dialect: Dialect
    model: str  # the server's name for it
    trial: tuple[str, Json]  # a route and a body that are known to work
    shows_tools: bool  # to its model


async def discover(config: EngineConfig) -> Upstream:
    return await once_up(config, _inspect)


async def once_up(config: EngineConfig, inspect: Callable[[Server, EngineConfig], Awaitable[T]]) -> T:
    """Inspect the upstream server, waiting for it if it is not up yet."""
    server, attempts = Server(config), itertools.count()
    try:
        while True:
            try:
                return await inspect(server, config)
            except Failure as failure:
                if failure.status in (401, 403):
                    raise LoadError(f"{failure}; check --upstream-key") from None
                if _is_permanent(failure):
                    raise LoadError(f"{failure}; check --upstream-url, which usually ends in /v1") from None
                if (earlier := next(attempts)) % 10 == 0:
                    log.warning("%s; waiting for it", failure)
                await asyncio.sleep(wait_after(failure, earlier))
    finally:
        await server.close()


async def listed_entry(server: Server, name: str) -> Json:
    """What the server says of this model. Empty if it lists none."""
    listed = await server.models()
    entry = next((entry for entry in listed if entry.get("id") == name), {})
    if listed and not entry:
        names = ", ".join(str(entry.get("id")) for entry in listed[:10])
        raise LoadError(f"the upstream server has no model {name}; give one of these as --upstream-model: {names}")
    return entry


async def _inspect(server: Server, config: EngineConfig) -> Upstream:
    name = config.upstream_model or config.model
    entry = await listed_entry(server, name)
    dialect = DIALECTS.get(str(entry.get("owned_by")) if config.upstream_kind == "auto" else config.upstream_kind)
    dialect = dialect or GENERIC

    trial: tuple[str, Json] = CHAT, {"model": name, "messages": [{"role": "user", "content": "Hi"}]}
    try:
        plain = await server.trial(*trial)
    except Failure as failure:  # a base model has no chat template
        if isinstance(failure, Busy):
            raise
        trial = COMPLETIONS, {"model": name, "prompt": "Hi"}
        try:
            await server.trial(*trial)
        except Failure as second:
            raise second if _is_permanent(failure) else failure from None

    takes, shows_tools = {*dialect.constraints}, trial[0] == CHAT and await _shows_tools(server, trial[1], plain)
    if trial[0] == CHAT:
        takes.add("conversation")
        takes |= {"tools"} if shows_tools or "json_schema" in takes else set()
        takes |= {"template_variables"} if dialect.continues_chat else set()
    takes |= {"keep_special"} if dialect.with_special else set()

    own = await matching_tokenizer(config, partial(_check, server, name), "prompts")
    defaults = sampling_defaults(_folder(tokenizer_name(config), config.revision)) if own else {}
    if config.chat_template:
        if own is None:
            raise LoadError(TEMPLATE_NEEDS_TOKENIZER)
        own = Tokenizer(with_template(own.vocabulary, config.chat_template))
    tokenizer = own or Tokenizer(stand_in.vocabulary())
    stated = entry.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx")
    context = config.upstream_context or (stated if isinstance(stated, int) else _UNSTATED_CONTEXT)
    card = Card(
        model=config.served_model_name or config.model,
        revision=digest_of(name, config.revision, tokenizer.digest)[:16],
        context=min(context, config.max_model_len or context),
        vocab_size=tokenizer.backend.get_vocab_size(),
        eos_tokens=(),  # the server knows them
        tokenizer=tokenizer.digest,
        engine="remote",
        unsupported=dialect.unsupported(own is None),
        stand_in=own is None,
        takes_schemas="json_schema" in takes,
        takes=tuple(sorted(takes)),
        sampling_defaults={field: value for field, value in defaults.items() if field in dialect.names},
    )
    log.info(
        "%s runs upstream (%s), with a context of %d tokens, and is sent %s; tools are %s",
        *(card.model, dialect.name, card.context, "token ids" if own else "text and messages"),
        "passed on" if shows_tools else "described in the messages" if "tools" in takes else "refused",
    )
    return Upstream(card, tokenizer, dialect, name, trial, shows_tools)


async def _shows_tools(server: Server, chat: Json, plain: Counts) -> bool:
    """Whether a tool lengthens the prompt. Servers drop tools without a word if the template has no place for them."""
    try:
        counts = await server.trial(CHAT, chat | {"tools": [_TOOL], "tool_choice": "auto"})
    except Failure as failure:
        if not (_is_permanent(failure) or failure.status == 500):
            raise
        log.warning("a chat with a tool failed (%s)", failure)
        return False
    return (counts.prompt_tokens or 0) > (plain.prompt_tokens or 0)


def tokenizer_name(config: EngineConfig) -> str:
    return config.model if config.upstream_tokenizer == "auto" else config.upstream_tokenizer


async def matching_tokenizer(
    config: EngineConfig, check: Callable[[Tokenizer], Awaitable[None]], inputs: str
) -> Tokenizer | None:
    """Read the model's tokenizer, and `check` it against the server. None leaves the `inputs` for that to tokenize."""
    if config.upstream_tokenizer == "none":
        return None
    try:
        tokenizer = read_tokenizer(tokenizer_name(config), config.revision)
        await check(tokenizer)
    except LoadError as error:
        if config.upstream_tokenizer != "auto":
            raise LoadError(f"{error}; change --upstream-tokenizer, or set it to none") from None
        log.warning("%s; leaving %s for the upstream server to tokenize", error, inputs)
        return None
    return tokenizer


async def _check(server: Server, model: str, tokenizer: Tokenizer) -> None:
    """Raise LoadError unless the server takes token ids, and counts a sample's tokens as the tokenizer does."""
    tokens = tokenizer.encode(_SPECIMEN, add_special=False)
    for prompt in (_SPECIMEN, tokens):
        try:
            counted = (await server.trial(COMPLETIONS, {"model": model, "prompt": prompt})).prompt_tokens
        except Failure as failure:
            if not (_is_permanent(failure) or failure.status == 500):
                raise
            raise LoadError(f"a completion from text or token ids failed ({failure})") from None
        if counted not in (len(tokens), len(tokens) + 1):  # it may add a BOS
            raise LoadError(f"the upstream server counts {counted} tokens where the tokenizer makes {len(tokens)}")


def _is_permanent(failure: Failure) -> bool:
    return isinstance(failure, Refused) or (not isinstance(failure, Busy) and 300 <= failure.status < 500)


def read_tokenizer(name: str, revision: str | None) -> Tokenizer:
    """Read a model's tokenizer from a folder or from Hugging Face, without its weights and without transformers."""
    try:
        folder = _folder(name, revision)
        config = json.loads((folder / _CONFIG).read_bytes()) if (folder / _CONFIG).is_file() else {}
        template = config.get("chat_template")
        if (folder / _TEMPLATE).is_file():
            template = (folder / _TEMPLATE).read_text("utf-8")
        elif isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        return Tokenizer(
            Vocabulary(
                tokenizer_json=(folder / _TOKENIZER).read_text("utf-8"),
                chat_template=template,
                special_tokens={key: it for key, it in named.items() if key.endswith("_token") and isinstance(it, str)},
            )
        )
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise LoadError(f"the tokenizer of {name} cannot be read ({one_line(error)})") from error


def _folder(name: str, revision: str | None) -> Path:
    """Find or download the folder with a model's tokenizer.

    `loading.hub` would not do: it needs numpy, which a remote worker lacks, and it keeps trying where there is no
    network, while this worker should start at once without the tokenizer.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    # The tokenizer comes last, so that having it means having everything.
    cached = huggingface_hub.try_to_load_from_cache(name, _TOKENIZER, revision=revision)
    if isinstance(cached, str):
        return Path(cached).parent
    for other in huggingface_hub.list_repo_files(name, revision=revision):
        if other in (_CONFIG, _TEMPLATE, GENERATION_CONFIG):
            huggingface_hub.hf_hub_download(name, other, revision=revision)
    return Path(huggingface_hub.hf_hub_download(name, _TOKENIZER, revision=revision)).parent
