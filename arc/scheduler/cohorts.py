"""Requests that start decoding together, so that a benchmark can time decoding alone."""

from arc.types.request import Request


class Cohorts:
    """Holds a cohort's members back from decoding until all of them are prefilled."""

    def __init__(self) -> None:
        self.unprefilled: dict[str | None, set[str]] = {}  # request ids, by cohort

    def join(self, request: Request) -> None:
        if request.cohort is not None:
            self.unprefilled.setdefault(request.cohort, set()).add(request.id)

    def leave(self, request: Request) -> None:
        """Notes that the request is prefilled, or gone."""
        if (members := self.unprefilled.get(request.cohort)) is not None:
            members.discard(request.id)
            if not members:
                del self.unprefilled[request.cohort]

    def release(self, cohort: str | None) -> None:
        """Lets its members decode as they come, since they do not fit together."""
        self.unprefilled.pop(cohort, None)

    def holds(self, request: Request) -> bool:
        return request.cohort in self.unprefilled
