"""`headrace serve`: runs Redis and every service on one machine, as supervised child processes."""
