"""The grammar of a whole reply, from `response_format` and `tool_choice`. The reasoning before it stays free."""

import json

from minimax_jax.chat.formats import M1, TEXT_01, ReplyFormat
from minimax_jax.chat.parser import Turn
from minimax_jax.errors import InputError
from minimax_jax.server.lark import ANY, Grammar, either, escape, literal
from minimax_jax.server.protocol import ChatBody, Function, Json, NamedTool
from minimax_jax.server.tagged_grammar import tagged_call


def json_grammar(schema: Json) -> str:
    grammar = Grammar()
    return grammar.finish(grammar.json(schema))


def chat_grammar(turn: Turn, body: ChatBody) -> str | None:
    """None if the request leaves the reply free."""
    grammar, format, schema, functions = Grammar(), turn.format, body.response_format.enforced, body.callable
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
    if schema is None and not body.must_call and (not functions or (several and not any(f.strict for f in functions))):
        return None
    if functions and not format.calls:
        raise InputError("This model's chat template has no format for tool calls, so they cannot be constrained.")

    answers = [] if schema is None or body.must_call else [grammar.json(schema)]
    if functions:
        calls = _calls(grammar, format, functions, several)
        if not answers and not body.must_call:
            # Any text will do until a call begins, be it in the reasoning or after it.
            return grammar.finish(f"/{ANY}/ | {grammar.text_until(escape(format.calls[0]))} {calls}")
        answers.append(f"{literal(format.calls[0])} {calls}")
    return grammar.finish(f"{_reasoning(grammar, turn)} {either(answers)}")


def _reasoning(grammar: Grammar, turn: Turn) -> str:
    if not turn.format.think or turn.thinking is False:
        return ""
    opening, closing = turn.format.think
    # The parser would take a call that began in the reasoning, where nothing constrains it.
    thought = grammar.text_until(escape(closing), without=escape(turn.format.calls[0]) if turn.tools else None)
    padding = r" /\n{1,2}/?" * turn.format.padded
    return thought + padding if turn.thinking else f"(({literal(opening)} {thought} | {literal(closing)}){padding})?"


def _calls(grammar: Grammar, format: ReplyFormat, functions: list[Function], several: bool) -> str:
    """What follows the opening tag."""
    call = either(_call(grammar, format, function) for function in functions)
    line, (opening, closing) = literal("\n"), map(literal, format.calls)
    if format is TEXT_01:
        block = f"{line} {call} {line} {closing}"
        return block + f" ({line}? {opening} {block})*" * several
    return f"{line} ({call} {line}){'+' * several} {closing}"


def _call(grammar: Grammar, format: ReplyFormat, function: Function) -> str:
    schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
    if format not in (M1, TEXT_01):
        return tagged_call(grammar, format, function, schema)
    before, after = f"functions.{function.name}(", ")"
    if format is M1:
        before, after = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": ', "}"
    return f"{literal(before)} {grammar.json(schema, lenient=not function.strict)} {literal(after)}"
