"""The one file that a worker needs in order to join."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from fedsieve_common.config.schema import HostAndPort, Section
from fedsieve_common.errors import ConfigError
from fedsieve_common.files import read_typed_file, write_secret

MAX_INVITE_BYTES = 64 << 10


class Invite(Section):
    format: Literal[1] = 1
    name: str
    site: int = Field(ge=0)
    address: HostAndPort
    trust_root: str = Field(pattern="-----BEGIN CERTIFICATE-----", repr=False)
    credential: str = Field(pattern=r"^[A-Za-z0-9_-]{20,200}$", repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(read_typed_file(path, "invite", MAX_INVITE_BYTES))
        except ValidationError as error:
            # Pydantic's own message would quote the credential.
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise ConfigError(
                f"{path} is not an invite that this version can read ({where}{problem['msg']}); "
                "copy it again, whole, from the coordinator"
            ) from None

    def write(self, path: Path) -> None:
        write_secret(path, self.model_dump_json(indent=2) + "\n")
