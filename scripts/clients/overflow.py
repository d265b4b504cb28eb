"""LiteLLM and LangChain must each know a prompt that is too long for what it is."""

import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

MESSAGES = [{"role": "user", "content": "word " * 100_000}]

for provider in ("openai", "anthropic"):
    try:
        litellm.completion(f"{provider}/default", MESSAGES)
    except litellm.ContextWindowExceededError as error:
        print(provider, type(error).__name__)
    else:
        raise AssertionError(provider)
try:
    ChatOpenAI(model="default").invoke(MESSAGES)
except ContextOverflowError as error:
    print(type(error).__name__)
else:
    raise AssertionError("LangChain")
