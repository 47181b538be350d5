"""Text-01 has no reasoning, and writes each call as TypeScript in a block of its own."""

from minimax_jax.chat.formats.base import Begin, Calls, ReplyFormat, written_arguments
from minimax_jax.chat.formats.json_arguments import read_arguments
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.lark import Grammar, literal
from minimax_jax.structured.schema import Function


class Text01Format(ReplyFormat):
    name = "Text-01"
    signs = ("function_setting", "<function_call>")
    calls = ("<function_call>```typescript", "```")

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`functions.add({"a": 1})`."""
        if not (yield from text.take_after_space("functions.")) or not (name := (yield from text.until("("))):
            return False
        begin(name.strip())
        if (yield from text.take_after_space(")")):
            write("{}")
            return True
        return (yield from read_arguments(text, write)) and bool((yield from text.take_after_space(")")))

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        arguments = grammar.json(function.schema, lenient=not function.strict)
        return f"{literal(f'functions.{function.name}(')} {arguments} {literal(')')}"

    def calls_grammar(self, call: str, several: bool) -> str:
        line, (opening, closing) = literal("\n"), map(literal, self.calls)
        block = f"{line} {call} {line} {closing}"
        return block + f" ({line}? {opening} {block})*" * several

    def write_calls(self, calls: Calls) -> str:
        written = (f"functions.{call['name']}({written_arguments(call)})" for call in calls)
        return "".join(f"{self.calls[0]}\n{call}\n{self.calls[1]}" for call in written)


TEXT_01 = Text01Format()
