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

    home: Path = Path("~/.tunery")
    server: str | None = None
    token: str | None = Field(default=None, repr=False)
    project: str | None = None
    database_url: str | None = Field(default=None, repr=False)
    redis_url: str | None = Field(default=None, repr=False)
    admin_token: str | None = Field(default=None, repr=False)
    log_format: Literal["text", "json"] = "text"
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
