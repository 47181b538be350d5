"""All that the check does, in the order of its worth. A task's name begins with its stage."""

from collections.abc import Mapping, Sequence

from benchmarks.gpu_check import measuring, models, report, steps
from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.cases import OPS, Sizes, cases
from benchmarks.gpu_check.configs import FAMILIES
from benchmarks.gpu_check.workers import Result, Task


def in_order_of_worth(interpret: bool) -> list[Task]:
    checked: list[Sizes] = ["tiny"] if interpret else ["tiny", "shards"]
    timed: list[Sizes] = ["tiny"] if interpret else ["shards", "released"]
    checks = [
        Task(f"check {case.name}", measuring.check, (op, sizes, case.name), kernels=_kernels(op, case))
        for sizes in checked
        for op in OPS
        for case in cases(op, sizes)
    ]
    whole = [Task("model hybrid, trained, with auto", models.check_answers)]
    whole += [Task(f"model {name}", models.check_model, (name,)) for name in models.MODELS]
    if not interpret:
        whole += [Task("model M2's share of eight, with auto", models.check_auto, ("M2, FP8 blocks",))]
    engine = [
        Task(f"step {name}: {step}", steps.time_step, (name, step), timed=True, kernels=family.kernels)
        for step in steps.sizes(interpret)
        for name, family in FAMILIES.items()
    ]
    ops = [(op, sizes, case) for sizes in timed for op in OPS for case in cases(op, sizes)]
    ops.sort(key=lambda each: not (each[2].target_ms or each[2].target_bandwidth))
    return [
        *checks,
        *whole,
        *engine,
        Task(report.LIMITS, measuring.measure_limits, timed=True),
        *(
            Task(
                f"op {case.name}",
                measuring.check_and_time,
                (op, sizes, case.name),
                timed=True,
                kernels=_kernels(op, case),
            )
            for op, sizes, case in ops
        ),
    ]


def failed_check(task: Task, tasks: Sequence[Task], results: Mapping[str, Result]) -> str | None:
    """Why a task is not worth timing, if kernels that it runs have failed a check."""
    failures = [each for each in tasks if not each.timed and "failed" in results.get(each.name, {})]
    wrong = [kernels for kernels in task.kernels if any(kernels in each.kernels for each in failures)]
    return f"{' and '.join(wrong)} failed a check" if wrong and task.timed else None


def _kernels(op: str, case: Case) -> tuple[str]:
    return (f"{op} {case.variant}".strip(),)
