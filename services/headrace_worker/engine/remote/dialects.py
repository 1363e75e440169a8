"""What each kind of server understands. Most ignore a field that they do not know, so none is sent on trust."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.families import THOUGHTS, markers_of
from headrace.messages import Sampling
from headrace_worker.engine.remote.schemas import Loosen, for_llama_cpp

Json = dict[str, Any]

_OPENAI = {name: name for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")}
_EXTENDED = _OPENAI | {name: name for name in ("top_k", "min_p", "repetition_penalty", "ignore_eos", "logit_bias")}
_EVERYWHERE = ("max_tokens", "seed", "n", "stop", "keep_special", "conversation")  # any server will do


def _response_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


@dataclass(frozen=True)
class Dialect:
    name: str
    names: Mapping[str, str]  # its name for each field of Sampling that it honours
    with_ids: Json = field(default_factory=dict)  # asks for the ids of the tokens that it generates
    with_logprobs: Json | None = None  # None: its logprobs do not say which tokens they are about
    with_special: Json = field(default_factory=dict)  # keeps the markers of thinking in the text
    constraints: Mapping[str, Callable[[Any], Json]] = field(default_factory=dict)  # by their fields of Sampling
    loosen: Loosen | None = None  # what its schemas need first
    salt: str | None = None  # the field that keeps tenants' cached prefixes apart
    continues_chat: bool = False  # it can go on with the assistant's unfinished message, and takes template variables

    def unsupported(self, stand_in: bool) -> tuple[str, ...]:
        """List the fields of Sampling that this server is not known to honour, which includes any new field."""
        honoured = {*_EVERYWHERE, *self.names, *self.constraints}
        if self.with_logprobs is not None:
            honoured.add("logprobs")
        if stand_in:
            honoured -= {"logit_bias", "logprobs"}
        return tuple(name for name in Sampling.__struct_fields__ if name not in honoured)

    def constrains(self, sampling: Sampling) -> bool:
        return any(getattr(sampling, name) is not None for name in self.constraints)

    def fields(self, sampling: Sampling, tenant: str) -> Json:
        """Translate sampling into the server's fields. Neutral values are sent too, as its defaults seldom are."""
        body = {theirs: getattr(sampling, ours) for ours, theirs in self.names.items()}
        if body.get("top_k") == 0:
            body["top_k"] = -1
        if not sampling.logit_bias:
            body.pop("logit_bias", None)
        if sampling.logprobs is not None:
            body |= {"logprobs": max(sampling.logprobs, 1), **(self.with_logprobs or {})}  # llama.cpp takes 0 as off
        for name, spell in self.constraints.items():
            body |= {} if (value := getattr(sampling, name)) is None else spell(value)
        if self.salt:
            body[self.salt] = hashlib.sha256(tenant.encode()).hexdigest()
        return body


GENERIC = Dialect("generic", _OPENAI)
_SGLANG = Dialect(
    "sglang",
    _EXTENDED,
    with_special={"skip_special_tokens": False},
    constraints={"json_schema": _response_format, "regex": lambda regex: {"regex": regex}},
    salt="cache_salt",
    continues_chat=True,
)
# It differs from SGLang in how it takes constraints, and can also name its tokens.
_VLLM = replace(
    _SGLANG,
    name="vllm",
    with_ids={"return_token_ids": True},
    with_logprobs={"return_tokens_as_token_ids": True},
    constraints={
        "json_schema": _response_format,
        "regex": lambda regex: {"structured_outputs": {"regex": regex}},
        "choices": lambda choices: {"structured_outputs": {"choice": choices}},
    },
)
_LLAMA_CPP = Dialect(
    "llamacpp",
    _EXTENDED | {"repetition_penalty": "repeat_penalty"},
    with_logprobs={},
    with_special={"preserved_tokens": sorted(markers_of(*THOUGHTS.values()))},  # it skips any that is no token
    constraints={
        "json_schema": lambda schema: {"json_schema": schema},  # its completions ignore response_format
        "gbnf": lambda gbnf: {"grammar": gbnf},
    },
    loosen=for_llama_cpp,
    continues_chat=True,
)
# By the `owned_by` that each gives its models.
DIALECTS = {dialect.name: dialect for dialect in (GENERIC, _VLLM, _SGLANG, _LLAMA_CPP)}
