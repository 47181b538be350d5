"""M2's prompt opens its reasoning, and it writes each argument as bare text in a tag."""

from minimax_jax.chat.formats.base import Begin, ReplyFormat
from minimax_jax.chat.formats.tagged_arguments import Value, read_name
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.lark import Grammar, escape, literal
from minimax_jax.structured.schema import Function, to_json
from minimax_jax.structured.tags import TaggedArguments

_PARAMETER, _END_PARAMETER, _END_INVOKE = "<parameter name=", "</parameter>", "</invoke>"


class M2Format(ReplyFormat):
    name = "M2"
    signs = ("<minimax:tool_call>",)
    think = ("<think>", "</think>")
    calls = ("<minimax:tool_call>", "</minimax:tool_call>")
    padded = True

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`<invoke name="add"><parameter name="a">1</parameter></invoke>`, with lists and objects as JSON."""
        if not (yield from text.take_after_space("<invoke name=")) or not (name := (yield from read_name(text))):
            return False
        schema, separator = begin(name), ""
        write("{")
        following = yield from text.take_after_space(_PARAMETER, _END_INVOKE)
        while following == _PARAMETER and (key := (yield from read_name(text))) is not None:
            write(f"{separator}{to_json(key)}: ")
            value, separator = Value(schema.member(key).types, write), ", "
            # A closing tag that no other tag follows is part of the value.
            while (yield from text.pour(value.add, _END_PARAMETER)):
                if following := (yield from text.take_after_space(_PARAMETER, _END_INVOKE)):
                    value.close()
                    break
                value.add(_END_PARAMETER)
            else:
                value.leave_open()
                return False
        write("}" if following == _END_INVOKE else "")
        return following == _END_INVOKE

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        opening = literal(f'<invoke name="{function.name}">\n')
        return f"{opening} {_Parameters(grammar, function).arguments()} {literal(_END_INVOKE)}"


class _Parameters(TaggedArguments):
    gap = "\n"

    def tags(self, key: str) -> tuple[str, str]:
        return escape(f'{_PARAMETER}"') + key + escape('">'), escape(_END_PARAMETER)


M2 = M2Format()
