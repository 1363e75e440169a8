"""An adapter for each wire protocol. The gateway and the aggregator share them, so a batch row equals a request."""
