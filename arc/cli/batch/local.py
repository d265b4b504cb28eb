"""Answering a job's requests with an engine in this process."""

from collections.abc import Generator
from contextlib import closing
from functools import cached_property

from arc.api import LLM
from arc.cli.batch.entries import Entry, Outcome
from arc.config.options import EngineOptions
from arc.config.origin import Origin, origin_of
from arc.config.resolve import resolve
from arc.server.protocol import Responder
from arc.server.registry import find_responder


class Local:
    """Loads nothing until there is something to answer."""

    def __init__(self, options: EngineOptions) -> None:
        self.model = options.model_id
        self._options = options

    @cached_property
    def origin(self) -> Origin:
        return origin_of(resolve(self._options))

    def answer(self, entries: list[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
        with LLM(self._options) as llm:

            def parse(entry: Entry) -> Responder:
                return find_responder(entry.url)(llm.service, entry.body)

            with closing(llm.respond(entries, parse)) as outcomes:
                for entry, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        yield entry, outcome
                    else:
                        responder, generation = outcome
                        yield entry, responder.whole(generation.completions())
