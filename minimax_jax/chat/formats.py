"""How each generation marks its reasoning and its tool calls. The chat template says which one a checkpoint speaks."""

from collections.abc import Callable
from dataclasses import dataclass

from minimax_jax.chat.json_calls import Begin, read_json_call, read_typescript_call
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.chat.tagged_calls import M3_PREFIX, read_m2_call, read_m3_call


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    name: str
    signs: tuple[str, ...] = ()
    """Text in a chat template that gives this format away."""
    think: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    """Each is an opening and a closing tag, or nothing."""
    read_call: Callable[[Scanner, Begin, Sink], Reading[bool]] | None = None
    padded: bool = False
    """Whether the tags stand on lines of their own. Those line ends belong to neither the reasoning nor the content."""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.think + self.calls


PLAIN = ReplyFormat(name="plain text")
TEXT_01 = ReplyFormat(
    name="Text-01",
    signs=("function_setting", "<function_call>"),
    calls=("<function_call>```typescript", "```"),
    read_call=read_typescript_call,
)
M1 = ReplyFormat(
    name="M1",
    signs=("<tool_calls>",),
    think=("<think>", "</think>"),
    calls=("<tool_calls>", "</tool_calls>"),
    read_call=read_json_call,
    padded=True,
)
M2 = ReplyFormat(
    name="M2",
    signs=("<minimax:tool_call>",),
    think=("<think>", "</think>"),
    calls=("<minimax:tool_call>", "</minimax:tool_call>"),
    read_call=read_m2_call,
    padded=True,
)
M3 = ReplyFormat(
    name="M3",
    signs=(M3_PREFIX, "<mm:think>"),
    think=("<mm:think>", "</mm:think>"),
    calls=(M3_PREFIX + "<tool_call>", M3_PREFIX + "</tool_call>"),
    read_call=read_m3_call,
)


def detect_format(template: str) -> ReplyFormat:
    return next((each for each in (M3, M2, M1, TEXT_01) if any(sign in template for sign in each.signs)), PLAIN)
