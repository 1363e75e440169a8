"""Makes one call, and repeats it through an outage: once for blocking code, and once for asyncio."""

import asyncio
import time
from math import inf
from typing import Any

import httpx

from headrace.client.calls import Call
from headrace.client.gateways import Attempts, Gateways


def send(gateways: Gateways, http: httpx.Client, call: Call, deadline: float = inf) -> Any:
    """Return the reply's JSON, or write the reply to the call's `download`. There is no retry after `deadline`."""
    attempts = Attempts(gateways, deadline)
    while True:
        try:
            with http.stream(**attempts.request(call)) as response:
                if response.is_success and call.download:
                    with call.download.open("wb") as file:
                        return file.writelines(response.iter_bytes())
                response.read()
        except httpx.TransportError as error:
            pause = attempts.broke(error)
        else:
            if response.is_success:
                return attempts.read(response)
            pause = attempts.refused(response)
        time.sleep(pause)


async def send_async(gateways: Gateways, http: httpx.AsyncClient, call: Call, deadline: float = inf) -> Any:
    attempts = Attempts(gateways, deadline)
    while True:
        try:
            async with http.stream(**attempts.request(call)) as response:
                if response.is_success and call.download:
                    with call.download.open("wb") as file:
                        async for data in response.aiter_bytes():
                            file.write(data)
                    return None
                await response.aread()
        except httpx.TransportError as error:
            pause = attempts.broke(error)
        else:
            if response.is_success:
                return attempts.read(response)
            pause = attempts.refused(response)
        await asyncio.sleep(pause)
