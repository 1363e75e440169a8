from pathlib import Path

from pydantic import Field, field_validator

from headrace.settings.common import CommonSettings, data_home
from headrace.settings.places import folder_path, host_list


class StoreSettings(CommonSettings):
    """Gateways, aggregators and the workers that take media must agree on these."""

    data_dir: Path = Field(default_factory=data_home, description="Holds files/. Default: ~/.local/share/headrace.")
    files_url: str = Field(
        "", repr=False, description="The file store: a folder, or an fsspec URL. Default: files/ in --data-dir."
    )

    _well_formed_data_dir = field_validator("data_dir")(folder_path)


class FileSettings(StoreSettings):
    """Gateways and aggregators must agree on these."""

    webhook_hosts: str = Field(
        "", description="HOST or HOST:PORT entries that webhooks may go to, separated by commas."
    )

    _well_formed_webhook_hosts = field_validator("webhook_hosts")(host_list)
