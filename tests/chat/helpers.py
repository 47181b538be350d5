"""Stand-ins for the released templates, and ways to cut a reply."""

import json

from minimax_jax.chat.parser import ReplyParser, Turn, parse_reply
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.structured.schema import argument_schemas
from minimax_jax.tokenizer import Tokenizer
from tests import tiny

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


def template_of(folder, source):
    tiny.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(Tokenizer.find(folder))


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
