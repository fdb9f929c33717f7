"""Whatever the plan, a step gives eager's loss, gradients, buffers and random stream.

ACSOLVE_PROGRAMS=1000 runs the long version.
"""

import copy
import os
import random

import pytest
import torch

from acsolve.pytorch.explain import report
from acsolve.solvers import registry
from tests.pytorch.helpers import planned, training_run
from tests.pytorch.programs import INGREDIENTS, Program, batches, random_program

SOLVERS = [name for name in registry.names() if name != "offloader"]  # it recomputes nothing
PROGRAMS = int(os.environ.get("ACSOLVE_PROGRAMS", len(SOLVERS)))
NAMES = sorted(INGREDIENTS)
LOWEST = {"peak": "min", "chunk": False}  # by recomputation alone

# A solver that declines a graph hands it to another, and would pass without being tested.
pytestmark = pytest.mark.filterwarnings("error:acsolve.*does not support this graph")


def with_work_to_repeat(seed):
    """A random program behind plain layers, so that its lowest peak takes recomputation."""
    drawn = random_program(seed)
    return Program(["twice", "twice", *drawn.names], drawn.mutates_input).double()


def assert_recomputes_and_trains_like_eager(program, **options):
    steps, inputs = [], batches()

    def wrap(model):
        steps.append(planned(model, **options))
        return steps[0]

    found = training_run(program, wrap, inputs)
    plans = report(steps[0]).plans
    assert any(len(plan.solution.schedule) > len(plan.graph.ops) for plan in plans)
    assert options.get("solver", "auto") in {plan.solution.solver for plan in plans}
    torch.compiler.reset()
    torch.testing.assert_close(
        found, training_run(program, lambda model: model, inputs), rtol=1e-8, atol=1e-9
    )


@pytest.mark.parametrize("names", [NAMES[start::9] for start in range(9)], ids="-".join)
def test_every_ingredient_survives_recomputing_all_that_can_be(names):
    torch.manual_seed(0)
    assert_recomputes_and_trains_like_eager(Program(names, mutates_input=True).double(), budget=0)


@pytest.mark.filterwarnings("ignore:acsolve.*does not compile")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_trains_like_eager(seed):
    solver, program = SOLVERS[seed % len(SOLVERS)], with_work_to_repeat(seed)
    takes_budget = "budget" in registry.get(solver).limits
    for limit in [LOWEST, {"budget": 0}][: 1 + takes_budget]:
        assert_recomputes_and_trains_like_eager(program, solver=solver, effort=0.1, **limit)


@pytest.mark.parametrize("draw", ["exponential", "multinomial", "bernoulli"])
def test_micro_batches_draw_eagers_numbers_into_a_transposed_tensor(draw):
    torch.manual_seed(0)
    program, inputs, steps = Program(["twice", "twice", "views", draw]).double(), batches(1), []

    def wrap(model):
        steps.append(planned(model, peak="min", effort=0.1))
        return steps[0]

    found, wanted = (training_run(program, how, inputs) for how in (wrap, lambda model: model))
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-8)
    assert report(steps[0]).plans[0].variant.batches > 1


def hooked(model, seen):
    def double(gradient):
        seen.append(gradient.clone())
        return 2 * gradient

    model.first.weight.register_hook(double)
    model.first.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))


def updating(model, seen):
    def update(weight):
        weight.data.sub_(weight.grad.clamp(-1, 1), alpha=0.1)
        weight.grad = None

    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(update)


FORMS = {"accumulation": None, "hooks": hooked, "autograd.grad": None, "consumed": updating}


def run_in_form(program, form, wrap, inputs):
    """Each batch finds the gradients, or the weights, that the one before it left."""
    model, seen = copy.deepcopy(program), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if FORMS[form]:
        FORMS[form](model, seen)
    for weight in weights if form != "consumed" else ():
        weight.grad = torch.ones_like(weight)
    step = wrap(model)
    torch.manual_seed(1)
    for number, batch in enumerate(inputs):
        seen.append(loss := step(batch.clone()))
        if form == "autograd.grad" and number % 2:
            seen.append(torch.autograd.grad(loss, weights, materialize_grads=True))
        else:
            loss.backward()
    return (seen, [weight.grad for weight in weights], model.state_dict(), torch.rand(3)), step


@pytest.mark.filterwarnings("ignore:acsolve.*does not compile")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_hands_over_its_gradients_like_eager(seed):
    form, program = list(FORMS)[seed % len(FORMS)], with_work_to_repeat(seed)
    options = {
        "gradients": "consumed" if form == "consumed" else "kept",
        "solver": random.Random(seed).choice(["auto", "anneal", "mincut"]),
    }
    inputs = batches(3)
    found, step = run_in_form(
        program, form, lambda model: planned(model, peak="min", effort=0.1, **options), inputs
    )
    assert any(plan.variants.freed for plan in report(step).plans)
    wanted, _ = run_in_form(program, form, lambda model: model, inputs)
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-8)


@pytest.mark.filterwarnings("ignore:acsolve.*does not compile")
@pytest.mark.parametrize("seed", range(max(2, PROGRAMS // 10)))
def test_a_random_program_trains_like_eager_on_inductor(seed):
    limit = [LOWEST, {"budget": 0}][seed % 2]
    with torch._inductor.config.patch(fallback_random=True):  # draws eager's numbers
        program = with_work_to_repeat(seed)
        assert_recomputes_and_trains_like_eager(program, backend="inductor", effort=0.1, **limit)
