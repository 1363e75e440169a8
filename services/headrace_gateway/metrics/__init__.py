"""The deployment as Prometheus sees it."""
