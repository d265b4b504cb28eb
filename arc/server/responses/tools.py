"""Shows a request's tools to the model as plain functions, and reads its calls back."""

from contextlib import suppress
from typing import Any, NamedTuple

from arc.frontend.notices import warn_once
from arc.frontend.request import ChatRequest
from arc.server.body import load_json
from arc.server.fields import MAX_TOOLS, convert
from arc.server.history import function_tool, leave_out_tool
from arc.server.responses import wire
from arc.server.responses.lark import NotRegular, as_regex
from arc.types.errors import RequestError

INPUT = "input"  # the one parameter of the function that stands for a custom tool


class Declared(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def shown_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.functions: list[dict[str, Any]] = []
        self.schemas: dict[str, dict[str, Any]] = {}  # those that enforce custom tools' grammars
        self._declared: dict[str, Declared] = {}  # by the name that the model is shown
        for at, fields in enumerate(tools):
            if fields.get("type") == "namespace":
                namespace = convert(fields, wire.Namespace, f"tools[{at}]")
                for number, inner in enumerate(namespace.tools):
                    self._add(inner, f"tools[{at}].tools[{number}]", namespace.name)
            else:
                self._add(fields, f"tools[{at}]")

    def find(self, name: str) -> Declared:
        """The tool that the model named. One that it made up is passed on, for the client to refuse."""
        return self._declared.get(name, Declared(name))

    def _add(self, fields: dict[str, Any], where: str, namespace: str | None = None) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise RequestError(f"tools has more than {MAX_TOOLS} tools", "tools")
        if (kind := fields.get("type", "function")) == "function":
            tool = convert(fields, wire.FunctionTool, where)
            name = shown_name(tool.name, namespace)
            self.functions.append(function_tool(name, tool.description, tool.parameters, tool.strict))
            self._declared[name] = Declared(tool.name, namespace)
        elif kind == "custom":
            self._add_custom(convert(fields, wire.CustomTool, where), namespace)
        else:
            leave_out_tool(str(kind))

    def _add_custom(self, tool: wire.CustomTool, namespace: str | None) -> None:
        name, shown = shown_name(tool.name, namespace), _input_schema()
        if (grammar := tool.format) and grammar.type == "grammar":
            shown = _input_schema(description=f"Text in this {grammar.syntax} grammar:\n{grammar.definition}")
            if pattern := _pattern(name, grammar):
                self.schemas[name] = _input_schema(pattern=pattern)
        self.functions.append(function_tool(name, tool.description, shown, strict=False))
        self._declared[name] = Declared(tool.name, namespace, custom=True)


def _input_schema(**keywords: str) -> dict[str, Any]:
    properties = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}


def _pattern(name: str, grammar: wire.InputFormat) -> str | None:
    """What a custom tool's input is held to."""
    try:
        return f"^(?:{grammar.definition if grammar.syntax == 'regex' else as_regex(grammar.definition)})$"
    except NotRegular as reason:
        warn_once(f"the grammar of the tool {name!r} is shown to the model, and not enforced: {reason}")
        return None


def custom_input(arguments: str) -> str:
    """The text that a call passed to a custom tool, also if it was cut off or put under another key."""
    for ending in ("", "}", '"}'):
        with suppress(RequestError):
            fields = load_json((arguments + ending).encode())
            values = list(fields.values()) if isinstance(fields, dict) else [fields]
            return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
    return arguments


def apply_choice(request: ChatRequest, given: str | dict[str, Any]) -> None:
    """Sets the request's choice of tools from the body's `tool_choice`."""
    if given in ("auto", "none", "required"):
        request.tool_choice = given  # type: ignore[assignment]
        return
    choice = convert(given, wire.ToolChoice, "tool_choice")
    if choice.type == "allowed_tools":
        own = [each for each in choice.tools if each.type in ("function", "custom")]
        request.allowed_tools = [shown_name(each.name or "", each.namespace) for each in own]
        request.tool_choice = choice.mode
    elif choice.type in ("function", "custom"):
        request.tool_choice, request.forced_tool = "required", shown_name(choice.name or "", choice.namespace)
    else:
        raise RequestError(
            f"tool_choice forces a tool of the type {choice.type[:100]!r}, which only OpenAI's service has; "
            "send a function or a custom tool, and run it in the client",
            "tool_choice",
        )
