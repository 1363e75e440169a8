"""A model's limits on a prompt and on its answer."""

from dataclasses import dataclass

from headrace.messages import Card
from headrace.protocols.openai.bodies import Body, ChatBody
from headrace.requests.errors import ApiError, invalid
from headrace.settings.gateway import GatewaySettings
from headrace.tokenizer import Tokenizer

_SAMPLE = 16  # characters a token that fits: of a longer prompt, so much is tokenized first


@dataclass(frozen=True)
class Limits:
    settings: GatewaySettings
    card: Card
    body: Body

    @property
    def _param(self) -> str:
        return "messages" if isinstance(self.body, ChatBody) else "prompt"

    @property
    def _longest(self) -> int:
        return min(self.settings.max_prompt_tokens or self.card.context, self.card.context)

    def refuse_vast(self, index: int, text: str, tokenizer: Tokenizer) -> None:
        """Tokenizing megabytes takes seconds, and the beginning is enough to tell."""
        enough = max(_SAMPLE * self._longest, 1 << 17)
        if len(text) > 2 * enough and (count := len(tokenizer.encode(text[:enough]))) > 2 * self._longest:
            raise self._too_long(index, f"more than {count}")

    def new_tokens(self, index: int, tokens: list[int], default: int | None, only_lower: bool = False) -> int:
        """How many tokens may follow this prompt. A default shrinks to fit; what was asked for has to fit."""
        if not tokens:
            raise invalid(self._param, f"prompt {index} has no tokens")
        check_ids(tokens, self.card, self._param, f"prompt {index}")
        field = "max_tokens" if self.body.max_completion_tokens is None else "max_completion_tokens"
        asked: int | None = getattr(self.body, field)
        # Where the count is an estimate, only what surely does not fit is refused; the engine has the last word.
        count = self.card.count(tokens) // 2 if self.card.stand_in else len(tokens)
        said = f"at least {count}" if self.card.stand_in else str(count)
        ceiling, room = self.settings.max_new_tokens, self.card.context - count
        if count > self._longest or (room == 0 and asked != 0):
            raise self._too_long(index, said)
        if asked is not None and asked > ceiling:
            message = f"{field} is {asked} for prompt {index}, and the limit is {ceiling}; ask for fewer"
            if asked > room:
                message += f" (this model's maximum context length is {self.card.context} tokens)"
            raise invalid(field, message, "max_tokens_exceeded")
        if asked is None or only_lower:
            return min(limit for limit in (asked, default, ceiling, room) if limit is not None)
        if asked > room:
            raise invalid(
                self._param,
                f"this model's maximum context length is {self.card.context} tokens, but prompt {index} has "
                f"{said} and {field} is {asked}, which makes {count + asked}; shorten one of them",
                "context_length_exceeded",
            )
        return asked

    def _too_long(self, index: int, count: str) -> ApiError:
        if self._longest < self.card.context:
            limit = f"the maximum context length for a prompt is {self._longest} tokens here"
        else:
            limit = f"this model's maximum context length is {self._longest} tokens, the answer included"
        return invalid(self._param, f"{limit}, but prompt {index} has {count}; shorten it", "context_length_exceeded")


def check_ids(tokens: list[int], card: Card, param: str, what: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < card.vocab_size:
            raise invalid(param, f"{what} has the token {token}, but this model's run from 0 to {card.vocab_size - 1}")
