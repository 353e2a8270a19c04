"""Settings, read from the environment."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tunery_core.errors import BadInput

# In the home, the folder of remembered readings of scripts.
READINGS = "readings"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TUNERY_", env_ignore_empty=True, frozen=True, populate_by_name=True
    )

    # The folder of the SQLite database and of caches. It is made for its owner alone. No command that only
    # reads makes a database.
    home: Path = Path("~/.tunery")
    # A server to ask. Without one, everything runs in the caller's process. With a token, another host's
    # address without a scheme means `https://`. Localhost is never asked through a proxy.
    server: str | None = None
    # The bearer token to send.
    token: str | None = Field(default=None, repr=False)
    # The project of jobs, lists and new tokens. Without it, `default`.
    project: str | None = None
    # `postgresql://...` or `sqlite:///...`. Without it, SQLite in the home.
    database_url: str | None = Field(default=None, repr=False)
    # `redis://...`, for `serve` and `worker`.
    redis_url: str | None = Field(default=None, repr=False)
    # For `serve`: an admin's token of 32 characters or more, which is stored at the start. It revokes the one
    # that it replaces.
    admin_token: str | None = Field(default=None, repr=False)
    # Logs go to standard error, with `job` and `worker` as fields.
    log_format: Literal["text", "json"] = "text"
    # A CPU device's threads. Without it, one for each physical core.
    threads: int | None = Field(default=None, ge=1, le=1024, validation_alias="TVM_NUM_THREADS")

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.home.expanduser().resolve() / 'tunery.db'}"


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        variable = f"TUNERY_{field.upper()}" if field in Settings.model_fields else field
        raise BadInput(f"{variable}={first['input']}: {first['msg']}") from None
