"""A plan, told in lines of text."""

from collections.abc import Iterator
from dataclasses import astuple

from minimax_jax.planning.compiling import CompiledStep
from minimax_jax.planning.layouts import LOAD_CONTEXT, Layout
from minimax_jax.planning.plan import Plan
from minimax_jax.runtime import format_bytes


def describe_plan(plan: Plan) -> Iterator[str]:
    verdict = "fits" if plan.fits else "does not fit"
    groups, size = plan.data_parallel_size, plan.tensor_parallel_size
    layout = f", as {groups} groups of {size}" * (groups > 1)
    yield f"{plan.parameters:,} parameters: {verdict} on {groups * size} x {plan.gpu}{layout}"
    yield f"Experts split {plan.expert_parallel_size} way(s), dtype {plan.dtype}, KV cache {plan.kv_cache_dtype}"
    yield "\nEach GPU"
    yield _row("Usable", plan.usable_bytes_per_device)
    parts = {"draft": plan.draft_bytes_per_device, "vision tower": plan.vision_bytes_per_device}
    among = " and ".join(f"the {name}'s {format_bytes(size)}" for name, size in parts.items() if size)
    yield _row("Weights", plan.weight_bytes_per_device, among and f"with {among}")
    snapshots = f" and {plan.snapshots} snapshot(s)" if plan.snapshots else ""
    yield _row("States", plan.state_bytes_per_device, f"for {plan.max_num_seqs} sequence(s){snapshots}")
    yield _row("Activations", plan.activation_bytes_per_device, "set aside")
    tokens = plan.kv_tokens // groups
    yield _row("KV cache", plan.kv_bytes_per_device, f"{tokens:,} tokens at {plan.kv_bytes_per_token:,} bytes")
    if not plan.fits:
        yield "\nAny one of these would fit" if plan.alternatives else "\nNo single change makes it fit."
        yield from (f"  {each.flags:<32}context {each.max_model_len:,}" for each in plan.alternatives)
        return

    yield "\nRoom for"
    loads = {
        groups * plan.max_num_seqs: plan.context_at_max_num_seqs,
        plan.sequences_at_max_model_len: plan.max_model_len,
    }
    yield from (f"  {count} sequence(s) of {length:,} tokens" for count, length in sorted(loads.items()) if length)
    yield "\nBandwidth floor of a decode step"
    for floor in plan.decode_floors:
        load = f"{floor.batch} x {floor.context:,} tokens"
        yield f"  {load:<24}{floor.milliseconds:6.2f} ms to move {format_bytes(floor.bytes_per_device)} a GPU"


def describe_layouts(layouts: list[Layout], command: str | None) -> Iterator[str]:
    row = "  {:<18}{:>10}{:>12}{:>7}{:>12}{:>14}{:>10}".format
    yield f"\nLayouts, the best first, decoding all the sequences of up to {LOAD_CONTEXT:,} tokens that fit"
    yield row("", "Context", "KV tokens", "Batch", "Bandwidth", "Interconnect", "Tokens/s")
    for each in layouts:
        name = f"{each.data_parallel_size} group(s) of {each.tensor_parallel_size}"
        counts = (f"{count:,}" for count in (each.max_model_len, each.kv_tokens, each.batch))
        floors = (f"{floor:.2f} ms" for floor in (each.bandwidth_milliseconds, each.interconnect_milliseconds))
        yield row(name, *counts, *floors, f"{each.tokens_per_second:,}") if each.batch else f"  {name:<18}does not fit"
    if command:
        yield f"\n{command}"


def describe_step(step: CompiledStep, plan: Plan) -> Iterator[str]:
    collectives = ", ".join(f"{count} {kind}" for kind, count in step.collectives.items()) or "none"
    yield f"\nCompiled {step.step} step: {step.tokens} tokens in {step.rows} rows, {step.seconds:.0f} s"
    yield _row("Arguments", step.argument_bytes, f"{format_bytes(step.in_place_bytes)} updated in place")
    yield _row("Temporaries", step.temporary_bytes)
    yield _row("In all", step.total_bytes, f"{step.total_bytes / plan.total_bytes_per_device:.1%} of the plan")
    parts = {"Model": step.model, "Sampler": step.sampler, "Speculation": step.speculation}
    for name, (launches, nccl, graphs, waits) in ((name, astuple(part)) for name, part in parts.items() if part):
        yield f"  {name:<12}{launches:,} launches, {nccl} NCCL call(s), {graphs} CUDA graph(s), {waits} host wait(s)"
    yield f"  Among the model's launches: {step.kernel_launches} of Pallas kernels. Collectives: {collectives}"
    yield f"  Copies of a weight or a cache: {len(step.copies) or 'none'}"


def _row(name: str, count: int, remark: str = "") -> str:
    return f"  {name:<12}{format_bytes(count):>11}  {remark}".rstrip()
