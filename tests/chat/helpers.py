"""Stand-ins for the released templates, and ways to cut a reply."""

import json

from minimax_jax.chat.control_tokens import unescape
from minimax_jax.chat.parser import ReplyParser, parse_reply
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.chat.turn import Turn
from minimax_jax.structured.schema import argument_schemas
from minimax_jax.tokenizer import Tokenizer
from tests import tiny
from tests.shared import shared

# Each reads what its namesake reads, and spells replies as it does.
TEXT_01_LIKE = (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role }}{{ m.name }}]{{ m.content[0].text }}<|end|>{% endfor %}"
    "{% if tools %}function_setting{{ tools | tojson }}{% endif %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
M2_LIKE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role != 'developer' %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}"
    "{% if m.tool_calls %}{{ '\\n<minimax:tool_call>\\n' }}{% for call in m.tool_calls %}"
    "{{ '<invoke name=\"' + call.function.name + '\">\\n' }}{% for key, value in call.function.arguments.items() %}"
    "<parameter name=\"{{ key }}\">{{ value if value is string else value | tojson }}{{ '</parameter>\\n' }}"
    "{% endfor %}{{ '</invoke>\\n' }}{% endfor %}</minimax:tool_call>{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|><think>\\n' }}{% endif %}"
)
M1_LIKE = (
    "{% if tools %}<|system|>Answer in <tool_calls>: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<|{{ m.role }}|>"
    "{{ m.content[0].name }}{{ m.content[0].text }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# It reads an instruction only at the start, as the released M2's and M3's do.
M3_LIKE = (
    "{% macro nest(value) %}{% if value is mapping %}{% for key, each in value.items() if each is not none %}"
    "@<{{ key }}>{{ nest(each) }}@</{{ key }}>{% endfor %}{% elif value is string %}{{ value }}"
    "{% elif value is sequence %}{% for each in value %}@<item>{{ nest(each) }}@</item>{% endfor %}"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
    "<|system|>{{ identity }}{{ messages[0].content if messages[0].role in ('system', 'developer') }}"
    "{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' %}{{ '<mm:think>' + m.reasoning_content if m.reasoning_content }}</mm:think>"
    "{% endif %}{{ m.content }}{% if m.tool_calls %}@<tool_call>{% for call in m.tool_calls %}"
    '@<invoke name="{{ call.function.name }}">{{ nest(call.function.arguments) }}@</invoke>{% endfor %}'
    "@</tool_call>{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}{% endif %}"
).replace("@", "]<]minimax[>[")
STAND_INS = {"Text-01 stand-in": TEXT_01_LIKE, "M1 stand-in": M1_LIKE, "M2 stand-in": M2_LIKE, "M3 stand-in": M3_LIKE}
TEMPLATES = [*STAND_INS, "m1", "m2", "m3"]
TURNS = ["[e~[", "]~b]", "]~!b[", "<end_of_sentence>", "<beginning_of_sentence>", "<function_call>"]
TAGS = ["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>", "<mm:think>", "</mm:think>"]
TAGS += ["<tool_call>", "</tool_call>", "]<]minimax[>["]


def source_of(name):
    return STAND_INS.get(name) or shared(f"templates/{name}.jinja").read_text()


def tokenizer_with(folder, source):
    """As in the releases, the tokens round a turn are special, and those within one are only added."""
    tiny.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = Tokenizer.find(folder)
    tokenizer.backend.add_special_tokens(TURNS)
    tokenizer.backend.add_tokens(TAGS)
    return tokenizer


def template_of(folder, source):
    return ChatTemplate(tokenizer_with(folder, source), max_tokens=4096)


def prompt_of(template, *arguments, **settings):
    return unescape(template.render(*arguments, **settings))


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def turn(format, tools=(), thinking=None):
    return Turn(format, thinking, argument_schemas(tools))


def summary(message):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def parse_at_every_split(turn, text):
    """The reasoning, the content and the calls, which must not depend on how the text is cut."""
    whole = summary(parse_reply(turn, text))
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        parser = ReplyParser(turn)
        for piece in pieces:
            parser.feed(piece)
        parser.feed("", last=True)
        assert summary(parser.message) == whole, pieces
    return whole


def same_json(text, value):
    """Python's == would take 1 for True."""
    return json.dumps(json.loads(text), sort_keys=True) == json.dumps(value, sort_keys=True)
