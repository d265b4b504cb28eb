"""Grade-school maths problems (Cobbe et al., 2021), answered greedily and scored by the final number."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from arc.chat.codec import Codec
from arc.chat.format import Conversation
from arc.config.resolve import EngineConfig
from arc.engine.engine import Engine
from arc.eval.corpus import load_codec
from arc.eval.forcing import Progress, generate
from arc.eval.record import Accuracy, Estimate, Method, Result
from arc.system.textfile import numbered_lines, read_text
from arc.types.errors import UsageError
from arc.types.request import Request

INSTRUCTION = "Work it out step by step, then give the final number on a line of its own after ####."
NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    prompt: list[int]
    answer: Decimal


def final_number(text: str) -> Decimal | None:
    """The first number after the last ####, or else the last number."""
    _, marker, ending = text.rpartition("####")
    numbers = (NUMBER.findall(ending)[:1] if marker else []) or NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def read_problems(path: Path, codec: Codec, limit: int | None) -> list[Problem]:
    problems = []
    for number, line in numbered_lines(read_text(path))[:limit]:
        try:
            entry = json.loads(line)
            question, answer = entry["question"], final_number(str(entry["answer"]))
        except (ValueError, KeyError, TypeError):
            question = answer = None
        if not isinstance(question, str) or answer is None:
            raise UsageError(
                f"{path}, line {number}: expected JSON with a question, and an answer that holds a number"
            )
        conversation = Conversation(
            messages=[{"role": "user", "content": f"{question}\n{INSTRUCTION}"}],
            # Without reasoning, which would not fit in the token limit.
            options=dict(codec.format.efforts.get("none", {})),
        )
        prompt = codec.tokenizer.encode(codec.render(conversation), add_special_tokens=False)
        problems.append(Problem(prompt, answer))
    if not problems:
        raise UsageError(f"{path} holds no problems")
    return problems


class Gsm8kTask:
    generates = True

    def __init__(
        self, config: EngineConfig, *, data: Path, limit: int | None, max_tokens: int | None
    ) -> None:
        max_tokens = max_tokens or 512
        self._codec = load_codec(config, "--task gsm8k")
        self._problems = read_problems(data, self._codec, limit)
        self._max_tokens = max_tokens
        self._reference: list[int] = []

        self.requests = len(self._problems)
        self.longest = max(len(problem.prompt) for problem in self._problems) + max_tokens
        if self.longest > config.max_seq_len:
            raise UsageError(
                f"the longest problem and --max-tokens come to {self.longest} tokens, "
                f"past the context limit of {config.max_seq_len}"
            )
        self.method: Method = {"data": data.name, "problems": self.requests, "max_tokens": max_tokens}

    def measure(self, engine: Engine, result: Result, progress: Progress) -> None:
        requests = [
            Request(id=str(index), prompt=problem.prompt, max_tokens=self._max_tokens)
            for index, problem in enumerate(self._problems)
        ]
        outputs = generate(engine, requests, progress)
        correct = [
            int(final_number(self._codec.tokenizer.decode(output.tokens)) == problem.answer)
            for output, problem in zip(outputs, self._problems, strict=True)
        ]
        self._reference = self._reference or correct
        result.gsm8k = Accuracy(
            accuracy=Estimate.of(correct),
            change=Estimate.of(now - then for now, then in zip(correct, self._reference, strict=True)),
            cut_short=sum(output.finish_reason == "length" for output in outputs),
            correct="".join(map(str, correct)),
        )
