"""The Python client. The blocking and asyncio clients share everything but their I/O loops."""
