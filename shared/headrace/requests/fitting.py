"""Adapts an agent's request to the served model. Agents name hosted models, and set a reasoning effort by default."""

from headrace.requests import remote
from headrace.requests.models import Models, ServedModel
from headrace.requests.request import ChatRequest


async def fit_to_model(request: ChatRequest, models: Models) -> ServedModel:
    """Put the default model in place of an alias, and drop a reasoning effort that the model has no setting for."""
    use_default = request.model_is_alias and request.model not in await models.cards()
    card, tokenizer = served = await models.model(None if use_default else request.model)
    request.model = card.model
    if remote.goes_as_messages(request, card, tokenizer):
        takes_effort = "template_variables" in card.takes
    else:
        takes_effort = bool(tokenizer.thinking_switches)
    if not takes_effort and request.reasoning_effort != "none":
        request.reasoning_effort = None
    return served
