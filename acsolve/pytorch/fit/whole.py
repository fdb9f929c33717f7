"""What a step takes when it is traced whole, as `compile` runs it."""

from dataclasses import replace

from acsolve.core.budget import Limit
from acsolve.core.errors import BudgetError
from acsolve.core.step import Resident
from acsolve.planning.report import assess
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch.fit.job import UNCOUNTED_CODE, Job
from acsolve.pytorch.rehearsal import Rehearsal, lowest_as_compiled, rehearse

_FEW_NODES = 2000  # up to here, tracing is quick
_LEAST_CORRECTION = 1.005


class Whole:
    def __init__(self, job: Job) -> None:
        self.job, fused = job, job.options.backend == "inductor"
        self.options = job.options if fused else replace(job.options, backend="aot_eager")
        self._counts_code = fused and not job.on_meta
        self._factor = UNCOUNTED_CODE if fused and job.on_meta else 1.0
        self._traced: dict[int, Rehearsal] = {}
        self._lowest: dict[int, StepPlan] = {}

    @property
    def is_quick(self) -> bool:
        joints = next(iter(self._traced.values())).joints
        return sum(len(joint.module.graph.nodes) for joint in joints) <= _FEW_NODES

    def needed(self, size: int) -> int:
        """The lowest limit under which the step runs, but for the optimizer's temporaries."""
        job, options = self.job, self.options
        if size not in self._traced:
            job.say(f"tracing size {size}")
            args, kwargs = job.inputs(size)
            settings = {"cost": options.cost, "backend": options.backend, "device": job.traced_on}
            with job.rehearsing():
                rehearsal = rehearse(job.model, *args, kwargs=kwargs, **settings)
                self._traced[size] = replace(
                    rehearsal, resident=job.resident(size), on_card=job.device.type == "cuda"
                )
                self._lowest[size] = self._traced[size].planned(options, Limit("peak"))
            for plan in self._lowest[size].plans:
                plan.solution.require()
        lowest = self._lowest[size]
        return lowest.step.resident.total + int(self._factor * _step_bytes(lowest))

    def confirms(self, size: int) -> bool:
        """Inductor's code is counted, and if that is over the limit, later figures are higher."""
        if not self._counts_code:
            return True
        job, predicted = self.job, self._lowest[size]
        job.say(f"generating the code for size {size}")
        settings = job.request.settings
        counted = lowest_as_compiled(job.model, *job.inputs(size), self.options, settings)
        used = _step_bytes(replace(counted, step=predicted.step))
        if predicted.step.resident.total + used <= job.limit:
            return True
        self._factor = max(used / _step_bytes(predicted), self._factor * _LEAST_CORRECTION)
        return False

    def extra_cost(self, size: int) -> float | None:
        self.job.say(f"planning size {size}")
        with self.job.rehearsing():
            found = assess(self._traced[size].planned(self.options))
        return (found if found.peak_bytes else assess(self._lowest[size])).extra_cost

    def refusal(self, size: int) -> BudgetError:
        cap = self.job.limit - self._lowest[size].step.resident.total
        return assess(replace(self._lowest[size], limit=self.options.limit, cap=cap)).error()


def _step_bytes(planned: StepPlan) -> int:
    """The step's own, which grow with its size. The optimizer's temporaries do not."""
    return replace(planned, step=replace(planned.step, resident=Resident())).used()
