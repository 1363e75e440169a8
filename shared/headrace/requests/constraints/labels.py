"""Checks a chat that asks for its labels' probabilities, and tokenizes the labels."""

from headrace.messages import Card
from headrace.requests.chat_template import THINKING_SWITCHES
from headrace.requests.errors import invalid, shown, unsupported
from headrace.requests.models import by_engine
from headrace.requests.request import ChatRequest
from headrace.tokenizer import Tokenizer

MAX_LABELS = 256
MAX_LABEL_CHARACTERS = 256


def prepare_confidence(request: ChatRequest, card: Card) -> None:
    """Switch reasoning off, and refuse a request with no labels or with a field that scoring them cannot honour."""
    param, variables = request.param("confidence"), request.template_variables
    if not (request.format and request.format.choices):
        raise invalid(param, f"{param} needs the labels to choose among; send them as structured_outputs.choice")
    if "forced" in card.unsupported:
        raise unsupported(param, f"{by_engine(card)}, whose server cannot score given labels")
    conflicts = {
        "tools": request.tools and request.tool_choice.names != [],
        "logprobs": request.sampling.logprobs is not None,
        "logit_bias": request.logit_bias,
        "speech": request.speech,
        "reasoning_effort": request.reasoning_effort not in (None, "none"),
        "template_variables": any(variables.get(it) not in (None, False, "none") for it in THINKING_SWITCHES),
    }
    for field, is_given in conflicts.items():
        if is_given:
            why = f"together with {param}, which scores each label as the whole reply, with no reasoning before it"
            raise unsupported(request.param(field), why)
    request.reasoning_effort = "none"
    request.template_variables = {name: value for name, value in variables.items() if name not in THINKING_SWITCHES}


def spell_labels(request: ChatRequest, tokenizer: Tokenizer, prompt: str, room: int) -> dict[tuple[int, ...], str]:
    """The request's distinct labels, by the tokens that each has after `prompt`. At most `room` tokens fit there."""
    assert request.format and request.format.choices
    labels, param = dict.fromkeys(request.format.choices), request.format.param
    if len(labels) > MAX_LABELS:
        raise invalid(param, f"{param} has {len(labels)} labels, and the limit for confidence is {MAX_LABELS}")
    spelled: dict[tuple[int, ...], str] = {}
    for label in labels:
        tokens = tuple(_tokens_after(prompt, label, tokenizer)) if len(label) <= MAX_LABEL_CHARACTERS else ()
        if not tokens:
            limit = f"for confidence each needs 1 to {MAX_LABEL_CHARACTERS} characters that the model can write"
            raise invalid(param, f"{param} has the label {shown(label)}, but {limit}")
        if len(tokens) > room:
            message = f"this model's maximum context length leaves {room} tokens after the prompt, but the label"
            raise invalid(param, f"{message} {shown(label)} has {len(tokens)}", "context_length_exceeded")
        if spelled.setdefault(tokens, label) != label:
            raise invalid(param, f"the model cannot tell the labels {shown(spelled[tokens])} and {shown(label)} apart")
    return spelled


def _tokens_after(prompt: str, label: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenize a label as text that follows the prompt.

    SentencePiece puts a space before a text's first word. That is right after "[/INST]", and wrong after a line end.
    """
    text, line_end = tokenizer.markers.escape(label), tokenizer.encode_chat("\n")
    if prompt[-1:].isspace() and (both := tokenizer.encode_chat(f"\n{text}"))[: len(line_end)] == line_end:
        return both[len(line_end) :]
    return tokenizer.encode_chat(text)
