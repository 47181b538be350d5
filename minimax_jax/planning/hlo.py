"""Reading XLA's optimised program for what should not be in it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\w+\[[\d,]*\](?:\{.*?\})?")
_COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")

# These hand an array on without moving it, or are free to read it only in part.
_PASSES_ON = {"tuple", "get-tuple-element", "opt-barrier", "custom-call", "while", "conditional", "call"}
_UPDATES = {"scatter", "dynamic-update-slice"}
# Below this many numbers lie the norms' weights, which are broadcast into larger results.
_SMALL = 2**16


class _Instruction(NamedTuple):
    name: str
    results: list[str]
    """Each array's dtype, shape and layout."""
    operations: set[str]
    """Its opcode, or those inside it if it is a fusion."""
    operands: list[str]
    attributes: str


def collectives(program: str) -> dict[str, int]:
    return dict(Counter(_COLLECTIVE.findall(program)))


def kernel_launches(program: str) -> int:
    return program.count('custom_call_target="mosaic_gpu')


def copies(program: str, arguments: tuple[str, ...]) -> list[str]:
    """The instructions that copy, cast, transpose or gather the whole of an argument whose name begins like these.

    Each argument is followed through the main computation, across the updates that are made to it in place.
    """
    held: dict[str, set[str]] = {}
    found = []
    for name, results, operations, operands, attributes in _main_instructions(program):
        inputs = set().union(*(held.get(operand, ()) for operand in operands))
        if operations == {"parameter"}:
            wanted = any(f'op_name="{argument}' in attributes for argument in arguments)
            held[name] = {result for result in results if wanted and _size(result) >= _SMALL}
        elif not inputs or "dot" in operations:
            continue
        elif operations == {"bitcast"}:
            held[name] = set(results)
        elif operations & _PASSES_ON:
            held[name] = inputs.intersection(results)
        elif operations & _UPDATES:
            held[name] = {result for result in results if _size(result) in map(_size, inputs)}
        elif max(map(_size, results)) >= min(map(_size, inputs)):
            found.append(f"{name}: {', '.join(sorted(inputs))} to {', '.join(results)}")
    if not any(held.values()):
        raise ValueError(f"the program has no large argument named like {arguments}")
    return found


def _main_instructions(program: str) -> Iterator[_Instruction]:
    computations = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in computations}
    main = next(body for entry, _, body in computations if entry)

    def operations(opcode: str, attributes: str) -> set[str]:
        if opcode != "fusion":
            return {opcode}
        body = bodies[re.findall(r"calls=%([\w.-]+)", attributes)[0]]
        inside = [operations(each, rest) for _, _, each, _, rest in _INSTRUCTION.findall(body)]
        return set().union(*inside) - _PASSES_ON

    for name, results, opcode, operands, attributes in _INSTRUCTION.findall(main):
        names = re.findall(r"%([\w.-]+)", operands)
        yield _Instruction(name, _ARRAY.findall(results), operations(opcode, attributes), names, attributes)


def _size(array: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", array[array.index("[") : array.index("]")])))
