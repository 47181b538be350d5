"""The grammar of a whole reply, from what it must be and what it may call. The reasoning before it stays free."""

from collections.abc import Sequence
from typing import NamedTuple

from minimax_jax.chat.turn import Turn
from minimax_jax.config.sampling import StructuredOutputsParams
from minimax_jax.errors import InputError
from minimax_jax.structured.lark import Grammar, either, escape, literal
from minimax_jax.structured.schema import Function
from minimax_jax.structured.strings import ANY

MOST_CHARACTERS = 2**20
# M2 ends its reasoning with a blank line, and then begins its calls on a new one.
_BLANK_LINES = r"/\n{1,3}/?"


class ToolChoice(NamedTuple):
    functions: Sequence[Function] = ()
    """Those that may be called."""
    must_call: bool = False
    several: bool = True


FREE = ToolChoice()


def reply_grammar(turn: Turn, wanted: StructuredOutputsParams | None, choice: ToolChoice) -> str | None:
    """None if the request leaves the reply free."""
    grammar, format, (functions, must_call, several) = Grammar(), turn.format, choice
    if wanted is None and not must_call and (not functions or (several and not any(f.strict for f in functions))):
        return None
    if len(repr((wanted, functions))) > MOST_CHARACTERS:
        raise InputError(
            f"The schemas or the grammar have over {MOST_CHARACTERS} characters, which is too many to enforce."
        )
    if functions and not format.calls:
        raise InputError("This model's chat template has no format for tool calls, so they cannot be constrained.")

    answers = [] if wanted is None or must_call else [grammar.answer(wanted)]
    if functions:
        calls = format.calls_grammar(either(format.call_grammar(grammar, each) for each in functions), several)
        if not answers and not must_call:
            # Any text will do until a call begins, be it in the reasoning or after it.
            return grammar.finish(f"/{ANY}/ | {grammar.text_until(escape(format.calls[0]))} {calls}")
        answers.append(f"{_BLANK_LINES * bool(format.think)} {literal(format.calls[0])} {calls}")
    return grammar.finish(f"{_reasoning(grammar, turn)} {either(answers)}")


def _reasoning(grammar: Grammar, turn: Turn) -> str:
    if not turn.format.think or turn.thinking is False:
        return ""
    opening, closing = turn.format.think
    # The parser would take a call that began in the reasoning, where nothing constrains it.
    thought = grammar.text_until(escape(closing), without=escape(turn.format.calls[0]) if turn.tools else None)
    padding = r" /\n{1,2}/?" * turn.format.padded
    return thought + padding if turn.thinking else f"(({literal(opening)} {thought} | {literal(closing)}){padding})?"
