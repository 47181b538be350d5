"""An option is declared once, and its keyword, its flag and its help follow."""

import dataclasses
import inspect

import pytest
import typer

import minimax_jax
from minimax_jax import cli
from minimax_jax.config.engine import Limits, LoadOptions, ServerOptions
from minimax_jax.config.training import TrainingOptions
from minimax_jax.server import serving


@pytest.mark.parametrize(
    ("function", "arguments"), [(minimax_jax.LLM, 1), (minimax_jax.load, 1), (minimax_jax.finetune, 3)]
)
def test_an_unknown_keyword_is_a_type_error_that_names_it(function, arguments):
    with pytest.raises(TypeError, match="colour"):
        function(*["absent"] * arguments, colour=True)


def test_a_keyword_of_another_function_is_refused_and_not_ignored():
    with pytest.raises(TypeError, match="max_model_len"):
        minimax_jax.load("absent", max_model_len=128)
    with pytest.raises(TypeError, match="load_format"):
        minimax_jax.finetune("absent", "absent", "absent", load_format="dummy")


@pytest.mark.parametrize(
    ("group", "function", "commands"),
    [
        (Limits, minimax_jax.LLM.__init__, ["generate", "chat", "serve", "plan", "verify", "demo"]),
        (LoadOptions, minimax_jax.load, ["generate", "chat", "serve", "verify", "demo"]),
        (TrainingOptions, minimax_jax.finetune, ["finetune"]),
        (ServerOptions, None, ["serve"]),
    ],
)
def test_each_option_is_a_keyword_and_a_flag_with_its_help(group, function, commands):
    program = typer.main.get_command(cli.make_app())
    for field in dataclasses.fields(group):
        for command in commands:
            (flag,) = [each for each in program.commands[command].params if each.name == field.name]
            assert flag.opts == ["--" + field.name.replace("_", "-")]
            assert flag.help == field.metadata["help"]
        if function:
            assert inspect.signature(function).parameters[field.name].default == field.default
            assert field.metadata["help"] in function.__doc__


def test_the_api_key_may_come_from_the_environment(command, monkeypatch):
    served = []
    monkeypatch.setattr(serving, "serve", lambda load, name, options: served.append((name, options)) or True)
    monkeypatch.setenv("MINIMAX_JAX_API_KEY", "secret")
    command("serve", "model", "--port", 0)
    assert [(name, options.keys, options.port) for name, options in served] == [("model", ["secret"], 0)]
