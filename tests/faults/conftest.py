from worker.engine.conftest import cache_dir, loaded

__all__ = ["cache_dir", "loaded"]
