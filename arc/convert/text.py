"""The tokens that calibration reads."""

from pathlib import Path

from arc.config.resolve import EngineConfig
from arc.eval.corpus import load_codec
from arc.system.textfile import read_text
from arc.types.errors import UsageError

# Not the text of `arc eval`, so that an evaluation never scores what calibration saw.
DEFAULT_TEXT = Path(__file__).with_name("default_text.txt")
DEFAULT_TOKENS = 65536
WINDOW_TOKENS = 1024


def calibration_windows(config: EngineConfig, path: Path, most_tokens: int) -> list[list[int]]:
    """Cuts a text into windows. Of a long text it keeps evenly spaced ones."""
    tokenizer = load_codec(config, "calibration").tokenizer
    start = tokenizer.encode("", add_special_tokens=True)
    tokens = tokenizer.encode(read_text(path), add_special_tokens=False)
    if not tokens:
        raise UsageError(f"{path} holds no text to calibrate on")
    length = min(WINDOW_TOKENS, most_tokens, config.max_seq_len - 1)
    body = max(1, length - len(start))
    windows = [start + tokens[i : i + body] for i in range(0, len(tokens), body)]
    count = min(len(windows), most_tokens // length)
    return [windows[i * len(windows) // count] for i in range(count)]
