"""Reads the token ids that a client made for one of OpenAI's embedding models, as LangChain does by default."""

import asyncio

from headrace.event_loop import computed
from headrace.requests.errors import invalid

_ENCODING = "cl100k_base"  # of all those models
_LOADING_SECONDS = 30
_MAX_TOKENS = 1 << 19  # in a request; OpenAI takes 300,000, and one token can be a hundred characters
_REMEDY = "Send text; with LangChain, give check_embedding_ctx_length=False"


async def decoded(inputs: list[list[int]], param: str) -> list[str]:
    """The texts that the ids stand for."""
    if (count := sum(map(len, inputs))) > _MAX_TOKENS:
        raise invalid(param, f"{param} has {count} token ids, and the limit is {_MAX_TOKENS}; send fewer at once")
    problem = f"{param} is token ids for one of OpenAI's models, and this server cannot read them"
    try:
        import tiktoken

        encoding = await asyncio.wait_for(asyncio.to_thread(tiktoken.get_encoding, _ENCODING), _LOADING_SECONDS)
    except ImportError:
        raise invalid(param, f"{problem} without the tiktoken package. {_REMEDY}") from None
    except (OSError, ValueError):  # tiktoken downloads the vocabulary, unless it is in its cache
        raise invalid(param, f"{problem}, since it could not get the vocabulary {_ENCODING}. {_REMEDY}") from None

    def decode(index: int) -> str:
        try:
            return encoding.decode(inputs[index])
        except (KeyError, OverflowError):
            raise invalid(
                f"{param}[{index}]", f"{param}[{index}] has an id that {_ENCODING} lacks. {_REMEDY}"
            ) from None

    return await computed(lambda: [decode(index) for index in range(len(inputs))], long=True)
