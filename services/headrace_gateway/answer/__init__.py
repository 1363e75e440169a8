"""The replies that only a gateway gives. Those that a batch's row can get too are in `headrace.protocols`."""
