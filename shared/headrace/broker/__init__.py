"""Every Redis key, command and script. `scripts/prelude.lua` lists the keys."""

from headrace.broker.broker import Broker
from headrace.broker.redis_client import Full, Refused, TooLarge, Unavailable, persist

__all__ = ["Broker", "Full", "Refused", "TooLarge", "Unavailable", "persist"]
