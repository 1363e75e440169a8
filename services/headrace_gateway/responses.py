"""Finds a tenant's stored responses, and the items that a later turn takes from them."""

import msgspec

from headrace.broker.records import State
from headrace.event_loop import SMALL_JSON, computed
from headrace.protocols.openai.responses.bodies import Item
from headrace.protocols.openai.responses.items import fill_ids
from headrace.protocols.openai.responses.output import ITEM_ID
from headrace.protocols.openai.responses.reply import ResponseReply
from headrace.protocols.parsing import is_request_id
from headrace.requests.errors import ApiError, invalid, shown
from headrace.requests.request import shape_of
from headrace_gateway.gateway import Gateway

MAX_REFERENCED = 256  # responses that one body's references may name; each is a trip to Redis


class StoredResponses:
    """Reads one tenant's stored responses, for one HTTP request. Another tenant's are simply not found."""

    def __init__(self, gateway: Gateway, tenant: str) -> None:
        self._gateway, self._tenant = gateway, tenant
        self._referenced: dict[str, dict[str | None, Item]] = {}
        self._referenced_bytes = 0

    async def find(self, id: str) -> State | None:
        async with self._gateway.relay.turns.holding():
            state = await self._gateway.broker.find(self._tenant, id) if is_request_id(id) else None
        settings = shape_of(state.request).response if state else {}
        return state if settings.get("store") or settings.get("background") else None

    async def get(self, id: str) -> State:
        if state := await self.find(id):
            return state
        raise ApiError(404, _missing("response", id), param="response_id", code="response_not_found")

    async def input(self, state: State) -> list[Item] | None:
        """All the items that the model was given, those of earlier turns too. None if they were not stored."""
        data = await self._gateway.broker.stored_input(state.request.uid)
        if not data:
            return None
        items = await computed(lambda: msgspec.json.decode(data, type=list[Item]), long=len(data) > SMALL_JSON)
        fill_ids(items, state.request.id)
        return items

    async def conversation(self, response: str) -> list[Item]:
        state, param = await self.find(response), "previous_response_id"
        if state is None or (items := await self.input(state)) is None:
            raise invalid(param, _missing("response", response), "previous_response_not_found")
        if state.answer is None:
            raise invalid(param, f"the response {shown(response)} has not finished; wait for it, or cancel it")
        return items + await self._output(state)

    async def item(self, id: str, param: str) -> Item:
        response = match["response"] if (match := ITEM_ID.fullmatch(id)) else ""
        if response not in self._referenced:
            if len(self._referenced) == MAX_REFERENCED:
                raise invalid(param, f"input refers to more than {MAX_REFERENCED} responses; send the items themselves")
            state = await self.find(response)
            self._referenced[response] = {it.id: it for it in await self._output(state)} if state else {}
        if (item := self._referenced[response].get(id)) is None:
            raise invalid(param, _missing("output item", id), "item_not_found")
        self._referenced_bytes += len(msgspec.json.encode(item))  # a short body can name a long item many times
        if self._referenced_bytes > (limit := self._gateway.settings.max_body_bytes):
            message = f"the items that input refers to have more than the limit of {limit} bytes; send fewer"
            raise ApiError(413, message, param=param, code="body_too_large")
        return item

    async def _output(self, state: State) -> list[Item]:
        if state.answer is None:
            return []
        reply = await ResponseReply.of(state.request, self._gateway.models)
        return msgspec.convert((await reply.finished(state.answer))["output"], list[Item])


def _missing(what: str, id: str) -> str:
    return f"there is no {what} {shown(id)}; a response is kept only for a while, and not if it has store: false"
