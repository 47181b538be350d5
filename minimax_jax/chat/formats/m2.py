"""M2's prompt opens its reasoning, and it writes each argument as bare text in a tag."""

from minimax_jax.chat.formats.base import Begin, ReplyFormat
from minimax_jax.chat.formats.m2_recovery import recover
from minimax_jax.chat.formats.tagged_arguments import Value, fits, read_name
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.lark import Grammar, escape, literal
from minimax_jax.structured.schema import Function, Schema, to_json
from minimax_jax.structured.tags import TaggedArguments

_INVOKE, _END_INVOKE = "<invoke name=", "</invoke>"
_PARAMETER, _END_PARAMETER = "<parameter name=", "</parameter>"


class M2Format(ReplyFormat):
    name = "M2"
    signs = ("<minimax:tool_call>",)
    think = ("<think>", "</think>")
    calls = ("<minimax:tool_call>", "</minimax:tool_call>")
    call_starts = (_INVOKE,)
    tagged_calls = always_thinks = padded = True

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`<invoke name="add"><parameter name="a">1</parameter></invoke>`, with lists and objects as JSON."""
        if not (yield from text.take_after_space(_INVOKE)) or not (name := (yield from read_name(text))):
            return False
        schema = begin(name)
        write("{")
        if (yield from text.take_after_space(_PARAMETER)):
            whole = yield from self._read_parameters(text, schema, write)
        else:
            whole = bool((yield from text.take_after_space(_END_INVOKE)))
        write("}" * whole)
        return whole

    def _read_parameters(self, text: Scanner, schema: Schema, write: Sink) -> Reading[bool]:
        """Values are passed on as they come, until a tag is in doubt. The rest of the call then waits for the end."""
        keys: list[str] = []
        doubtful = [each for tag in (_PARAMETER, _INVOKE, _END_INVOKE, *self.calls) for each in self.with_padding(tag)]

        def start(key: str) -> Value:
            write(f"{', ' * bool(keys)}{to_json(key)}: ")
            keys.append(key)
            return Value(schema.member(key).types, write)

        while (key := (yield from read_name(text))) is not None:
            value, begins = start(key), text.position
            tag = yield from text.pour(value.add, _END_PARAMETER, *doubtful)
            sent = text.position - len(tag or "")
            if tag != _END_PARAMETER or not fits(text.text[begins:sent], schema.member(key)):
                break
            if not (more := (yield from text.take_after_space(_PARAMETER))) and not (yield from self._take_end(text)):
                break
            value.close()
            if not more:
                return True
        else:
            return False

        yield from text.skip_past()
        _, (first, *others), end = recover(text.text, begins, keys, schema)
        value.add(text.text[sent : first[2]])
        for key, begins, ends in others:
            value.close()
            (value := start(key)).add(text.text[begins:ends])
        value.leave_open() if end is None else value.close()
        text.position = end or len(text.text)
        return end is not None

    def _take_end(self, text: Scanner) -> Reading[bool]:
        """The call's closing tag, if only another call or the end of the reply follows."""
        if not (yield from text.take_after_space(_END_INVOKE)):
            return False
        end = text.position
        yield from text.take_after_space(self.calls[1])
        clean = (yield from text.peek_after_space(_INVOKE, self.calls[0])) or (yield from text.only_space_remains())
        text.position = end
        return bool(clean)

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        opening = literal(f'<invoke name="{function.name}">\n')
        return f"{opening} {_Parameters(grammar, function).arguments()} {literal(_END_INVOKE)}"


class _Parameters(TaggedArguments):
    gap = "\n"

    def tags(self, key: str) -> tuple[str, str]:
        return escape(f'{_PARAMETER}"') + key + escape('">'), escape(_END_PARAMETER)


M2 = M2Format()
