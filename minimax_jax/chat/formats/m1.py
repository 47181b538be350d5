"""M1 reasons in `<think>`, and writes each call as a line of JSON."""

from minimax_jax.chat.formats.base import Begin, Calls, ReplyFormat, written_arguments
from minimax_jax.chat.formats.json_arguments import read_arguments, read_string
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.lark import Grammar, literal
from minimax_jax.structured.schema import Function, to_json


class M1Format(ReplyFormat):
    name = "M1"
    signs = ("<tool_calls>",)
    think = ("<think>", "</think>")
    calls = ("<tool_calls>", "</tool_calls>")
    call_starts = ("{",)
    always_thinks = padded = True

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`{"name": "add", "arguments": {"a": 1}}`. Arguments that come first wait for the name."""
        named, seen = False, False
        early: list[str] = []
        while (yield from text.take_after_space("," if named or seen else "{")):
            key = yield from read_string(text)
            if not (yield from text.take_after_space(":")):
                return False
            if key == "name" and not named and (name := (yield from read_string(text))):
                begin(name)
                write("".join(early))
                named = True
            elif (
                key == "arguments" and not seen and (yield from read_arguments(text, write if named else early.append))
            ):
                seen = True
            else:
                return False
        if not named or not (
            (yield from text.take_after_space("}")) or (yield from text.peek_after_space(self.calls[1]))
        ):
            return False
        write("" if seen else "{}")
        return True

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        before = literal(f'{{"name": {to_json(function.name)}, "arguments": ')
        return f"{before} {grammar.json(function.schema, lenient=not function.strict)} {literal('}')}"

    def write_calls(self, calls: Calls) -> str:
        lines = (f'{{"name": {to_json(call["name"])}, "arguments": {written_arguments(call)}}}' for call in calls)
        return "\n".join([self.calls[0], *lines, self.calls[1]])

    def write_reasoning(self, reasoning: str) -> str:
        return f"<think>\n{reasoning}\n</think>\n\n"


M1 = M1Format()
