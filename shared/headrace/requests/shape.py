"""What a request's record keeps so that any gateway can put its answer in the client's format."""

from typing import Literal

import msgspec
from msgspec import Struct

from headrace.messages import Request

Thinking = Literal["never", "possible", "begun"]  # begun: the prompt itself ends inside the thinking
Calls = Literal["never", "anywhere", "instead"]  # instead: the reply is either calls or formatted text


class Echo(Struct, array_like=True):
    text: str
    first_token: int  # the prompt's logprobs name all the others


class Shape(Struct, omit_defaults=True, kw_only=True):
    chat: bool
    model: str
    fingerprint: str = ""
    usage: bool = False  # whether a stream ends with it
    tokenizer: str = ""  # its digest, where there are logprobs to spell
    echoes: list[Echo] = []  # one a job
    thinking: Thinking = "never"
    calls: Calls = "never"
    staged: bool = False  # a choice has more to tell after its text has ended
    reply: str = ""  # on an audio route: "speech", or the transcript's format


def shape_of(request: Request) -> Shape:
    return msgspec.convert({"chat": False, "model": "auto"} | request.edge, Shape)
