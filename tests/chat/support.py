from llguidance import LLMatcher

from tests.chat.tiny_tokenizer import EOS


def accepts(tokenizer, grammar, text):
    """Whether the masks let a model write this text and end."""
    matcher = LLMatcher(tokenizer.guidance, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in [*tokenizer.encode(text, add_special_tokens=False), EOS]:
        allowed = matcher.compute_logit_bias()[token]
        assert not matcher.is_error(), matcher.get_error()
        if not allowed:
            return False
        matcher.consume_token(token)
    return True
