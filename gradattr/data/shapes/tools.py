"""Converts tool schemas and tool calls, as OpenAI, Anthropic and Gemini write them, to the form in transformers."""

from typing import Any

from gradattr.data.shapes.cells import first_present, map_to_dict, parse_structured
from gradattr.data.validation import BadRow, count_note

_NULL_NOTE = (
    "with null in a tool's {names}, which is learned as written. Parquet and Datasets add one for each key of another "
    "row, unless the cell is JSON text"
)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a row's tool schemas, each as {"type": "function", "function": ...}, or None if it has none."""
    tools = parse_structured(value, "tools")
    if not tools:
        return None
    tools = [parse_structured(tool, "tools") for tool in tools] if isinstance(tools, (list, tuple)) else [tools]
    tools = [schema for tool in tools for schema in _list_schemas(tool)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"tools must be a list of objects, not {tools!r:.60}")
    tools = [_wrap_schema(tool) for tool in tools]
    if not isinstance(value, str) and any(map(_has_null_property, tools)):
        count_note(_NULL_NOTE, "schema")
    return tools


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """Return a message's tool calls, with their arguments as dicts. `where` names the message for errors."""
    calls = parse_structured(value, where) or []
    return [_read_call(call, where) for call in (calls if isinstance(calls, (list, tuple)) else [calls])]


def _has_null_property(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if isinstance(properties := schema.get("properties"), dict) and None in properties.values():
        return True
    return any(map(_has_null_property, schema.values()))


def _list_schemas(tool: Any) -> list[Any]:
    """Return the schemas in one tool. Gemini lists several under one."""
    schemas = first_present(tool, "functionDeclarations", "function_declarations") if isinstance(tool, dict) else None
    return schemas if isinstance(schemas, list) else [tool]


def _wrap_schema(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("function") or not tool.get("name") or tool.get("type") not in (None, "function"):
        return tool
    schema = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": schema}


def _read_call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{where} has a tool call without a function name")
    # OpenAI's files hold the arguments as JSON text, and chat templates expect an object.
    raw_arguments = first_present(function, "arguments", "args", "input", "parameters")
    arguments = map_to_dict(parse_structured(raw_arguments, f"the tool call in {where}")) or {}
    if isinstance(raw_arguments, dict) and any(value is None for value in raw_arguments.values()):
        count_note(_NULL_NOTE, "arguments")
    identity = {"id": call_id} if (call_id := call.get("id") or call.get("toolUseId")) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
