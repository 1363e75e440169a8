"""The Python client. It needs only httpx. The blocking and asyncio clients share everything but their I/O loops."""
