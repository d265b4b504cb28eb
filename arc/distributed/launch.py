"""Where a process stands among ranks that were started for it. Nothing here imports torch."""

from collections.abc import Mapping

from msgspec import Struct

from arc.types.errors import UsageError


class Launch(Struct, frozen=True, kw_only=True):
    """A rank's place, as torchrun tells it. The first rank tells the workers that it starts likewise."""

    rank: int
    count: int
    local_rank: int  # on its machine, and so which GPU it takes
    local_count: int
    host: str  # of the store through which the ranks find each other
    port: int
    store_is_up: bool = True  # if not, the first rank serves it
    attempt: int = 0

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Launch | None":
        """Reads torchrun's variables. RANK and WORLD_SIZE alone do not count: clusters always set them."""
        if "TORCHELASTIC_RUN_ID" not in environ:
            return None
        try:
            return cls(
                **{field: int(environ[name]) for field, name in _NUMBERS.items()},
                host=environ["MASTER_ADDR"],
                store_is_up=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
                attempt=int(environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
            )
        except (KeyError, ValueError) as error:
            raise UsageError(f"TORCHELASTIC_RUN_ID is set, but not all that torchrun sets: {error}") from None

    def environ(self) -> dict[str, str]:
        return {name: str(getattr(self, field)) for field, name in _NUMBERS.items()} | {
            "MASTER_ADDR": self.host,
            "TORCHELASTIC_RUN_ID": "arc",
            "TORCHELASTIC_USE_AGENT_STORE": str(self.store_is_up),
            "TORCHELASTIC_RESTART_COUNT": str(self.attempt),
        }


_NUMBERS = {
    "rank": "RANK",
    "count": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_count": "LOCAL_WORLD_SIZE",
    "port": "MASTER_PORT",
}
