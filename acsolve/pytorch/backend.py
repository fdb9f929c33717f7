"""acsolve as a named back end of `torch.compile`, which sees graphs but never a whole step."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from acsolve.core.budget import Limit
from acsolve.core.errors import InputError, PlanWarning
from acsolve.planning.options import Options
from acsolve.pytorch import compat
from acsolve.pytorch.capture.dynamo import Backend, Code, resumes
from acsolve.pytorch.costs import models
from acsolve.pytorch.runtime import notes
from acsolve.pytorch.runtime.driver import Driver


def named_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Code:
    """`torch.compile(model, backend="acsolve", options={"peak": "12GiB"})`."""
    given = dict(options or {})
    limit = Limit.parse(given.pop("budget", None), given.pop("peak", None))
    own = {key: given.pop(key) for key in inspect.signature(Options).parameters if key in given}
    chosen = Options(limit, **own)
    models.check(chosen.cost)
    if given and chosen.backend != "inductor":
        raise InputError(f"unknown options {', '.join(given)}")
    code, complete = compat.traced_frame(module)
    if chosen.shared and (not complete or resumes(code)):
        warnings.warn(f"acsolve: {notes.BACKEND_SEES_NO_STEP}", PlanWarning, stacklevel=2)
    driver = Driver(None, chosen, compat.inductor_settings(mode, given), [], {})
    return Backend(driver.compile_graph)(module, inputs)
