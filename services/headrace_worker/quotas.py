"""What each tenant is entitled to, and what its tokens count for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OTHERS = "*"
_OUTPUT_COST = 2  # in input tokens, which are computed many to a step


@dataclass(frozen=True)
class Quotas:
    weights: Mapping[str, float] = field(default_factory=dict)
    rates: Mapping[str, float] = field(default_factory=dict)  # tokens a minute

    def weight(self, tenant: str) -> float:
        return self.weights.get(tenant) or self.weights.get(OTHERS, 1.0)

    def rate(self, tenant: str) -> float | None:
        return self.rates.get(tenant) or self.rates.get(OTHERS)

    def served(self, tenant: str, read: int, made: int) -> float:
        """What so many tokens of input and of output add to the tenant's counter."""
        return (read + _OUTPUT_COST * made) / self.weight(tenant)

    def owed(self, tenant: str, tokens: int) -> float:
        """The seconds that the tenant's rate takes to pay for them."""
        rate = self.rate(tenant)
        return 60 * tokens / rate if rate else 0.0
