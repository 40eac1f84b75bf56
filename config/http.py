"""How the gateway signs in to the HTTP servers that it reads."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from coldaisle.config.section import Positive, Section

LabelName = Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")]


class HttpAccess(Section):
    token_file: Path | None = None
    """Holds a bearer token. It is read again at every poll, so it can be rotated."""
    basic_auth_file: Path | None = None
    """Holds `user:password`, in place of `token_file`."""
    ca_file: Path | None = None
    """The authority to trust for https, in place of the system's."""
    timeout_s: Positive = 5.0

    @model_validator(mode="after")
    def _one_credential(self) -> Self:
        if self.token_file and self.basic_auth_file:
            raise ValueError("give token_file or basic_auth_file, not both")
        return self
