"""Counts the tokens of a conversation's prompt without queueing it, also where it is too long for the model."""

from headrace.event_loop import computed
from headrace.requests import remote
from headrace.requests.chat_template import render
from headrace.requests.constraints.grammar import calling_of
from headrace.requests.media import Attachments
from headrace.requests.models import Models
from headrace.requests.request import ChatRequest
from headrace.settings.gateway import GatewaySettings


async def count_tokens(request: ChatRequest, settings: GatewaySettings, models: Models) -> int:
    """Count a chat's prompt tokens. It is an estimate where a remote server has the tokenizer or the template."""
    (card, tokenizer), attachments = await models.model(request.model), Attachments(settings)
    await attachments.receive_inserts(request, card)

    def count() -> int:
        if as_messages := remote.goes_as_messages(request, card, tokenizer):
            text = remote.text_of(remote.conversation_of(request, calling_of(request, tokenizer), card, tokenizer))
        else:
            text = render(tokenizer, request, attachments).text
        return sum(map(card.count, tokenizer.encode_windows(text, chat=not as_messages, add_special=False)))

    return await computed(count, long=True)
