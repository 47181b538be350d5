"""A chat template as a program: the settings that it reads, and a limit on how long it may run."""

import functools

import jinja2
import jinja2.meta

MOST_STEPS = "most_template_steps"
"""The variable that a `limited` template takes."""

_ENVIRONMENT = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"], keep_trailing_newline=True)
_START = "{% set template_steps = namespace(left=" + MOST_STEPS + ") %}\n"
# This goes inside a tag's own closing delimiter, which then treats the white space after it as it did before.
_STEP = (
    " %}{% set template_steps.left = template_steps.left - 1 %}{% if template_steps.left < 0 %}"
    "{{ raise_exception('it has run for too long. Look for a loop in it.') }}{% endif "
)
# These tags are transformers' own, and mark text without changing it.
_PLAIN_TAGS = {"generation": "if true", "endgeneration": "endif"}


@functools.cache
def limited(source: str) -> str:
    """The same template, except that it counts each turn of a loop and each call of a macro, up to `MOST_STEPS`."""
    pieces, tag = [_START], None
    for _, kind, text in _ENVIRONMENT.lex(source):
        if kind == "block_begin":
            tag = ""
        elif kind == "name" and tag == "":
            tag, text = text, _PLAIN_TAGS.get(text, text)
        elif kind == "block_end" and tag in ("for", "macro", "call"):
            text = _STEP + text
        pieces.append(text)
    return "".join(pieces)


@functools.cache
def settings(source: str) -> set[str]:
    """The variables that it reads and does not always set itself."""
    used = jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(limited(source)))
    return used - {MOST_STEPS, "template_steps", "raise_exception", "strftime_now"}
