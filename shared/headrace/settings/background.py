"""Settings of the aggregator and the controller."""

from pydantic import Field

from headrace.settings.common import BackgroundSettings, FileSettings


class AggregatorSettings(BackgroundSettings, FileSettings):
    retention_seconds: float = Field(
        86_400, gt=0, allow_inf_nan=False, description="How long a finished request is kept."
    )
    feed_jobs: int = Field(
        2048, ge=1, description="The most prompts of one batch to keep queued. Keep it above what all workers run."
    )


class ControllerSettings(BackgroundSettings):
    migration: bool = Field(True, description="Move running jobs from crowded workers to free ones.")
