"""Each service counts in memory, its heartbeat adds that to totals in Redis, and any gateway serves them all."""
