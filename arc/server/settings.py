"""What the user asked of the server."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Each field is the `arc serve` option of the same name, and its default is the option's."""

    host: str = "127.0.0.1"
    port: int = 1234
    api_key: str | None = field(default=None, repr=False)
    served_model_name: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_queue: int = 4096
    request_memory_mb: int = 2048
    stall_timeout: float = 60.0
    client_timeout: float = 60.0
    drain_timeout: float = 30.0
    log_format: str = "text"
    log_interval: float = 10.0
    log_prompts: bool = False
    price_prompt: str | None = None
    price_cached_prompt: str | None = None
    price_completion: str | None = None
    datacenter: tuple[str, ...] = ()

    @property
    def priced(self) -> bool:
        return self.price_prompt is not None
