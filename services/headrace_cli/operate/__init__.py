"""The commands that inspect and steer a running deployment: status, requests, abort and drain."""
