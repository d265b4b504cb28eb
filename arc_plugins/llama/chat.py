"""Checkpoints of this architecture share no chat format, so their template tells which they use."""

from arc.plugins.chat import ChatFormat, JsonCalls, Template, generic_format, with_reasoning


def chat_format(template: Template) -> ChatFormat:
    if not template.mentions("ipython"):  # the role of a tool's result, from Llama 3.1 on
        return generic_format(template)
    bare_calls = ChatFormat(
        summary="the checkpoint's template; a tool call is a bare JSON object",
        render=template.render,
        # These templates refuse a history with several calls in one turn.
        tools=JsonCalls(arguments_key="parameters", several=False),
    )
    return with_reasoning(bare_calls, template)
