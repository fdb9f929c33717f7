import json

import pytest

import acsolve
from acsolve import InputError


def line(instruction, **fields):
    return json.dumps({"INSTRUCTION": instruction} | {k.upper(): v for k, v in fields.items()})


def constant(name, size):
    return [line("CONSTANT", name=name), line("MEMORY", name=name, memory=str(size))]


def call(name, args, result, size, time, alias=-1):
    return [
        line("CALL", name=name, args=args, result=[result], time=str(time)),
        line("MEMORY", name=result, memory=str(size)),
        line("ALIAS", name=result, alias=str(alias)),
    ]


LINES = [
    *constant("warm", 9),
    line("ANNOTATE", annotation="START"),
    *constant("x", 8),
    *call("conv", ["x"], "a", 100, 50),
    line("MUTATE", name="relu_", args=["a"], mutate=[0], time="7"),
    *call("view", ["a"], "flat", 100, 1, alias=0),
    line("COPY", dst="saved", src="flat"),
    *call("sum", ["flat"], "loss", 4, 10),
    line("ANNOTATE", annotation="BACKWARD"),
    *call("ones_like", ["loss"], "one", 4, 2),
    *call("conv_backward", ["one", "saved", "x"], "gradient", 30, 90),
    *(line("RELEASE", name=name) for name in ("a", "flat", "saved", "one", "loss", "unknown")),
]
LOG = "\n".join(LINES)


def test_a_log_gives_the_graph_worked_out_by_hand(write):
    graph = acsolve.load(write(LOG))
    assert [(op.target, op.reads, op.writes, op.cost) for op in graph.ops] == [
        ("conv", (0,), (1,), 50),
        ("relu_", (1,), (2,), 7),
        ("sum", (2,), (3,), 1 + 10),
        ("ones_like", (3,), (4,), 2),
        ("conv_backward", (4, 2, 0), (5,), 90),
    ]
    assert [(b.size, b.kept) for b in graph.buffers[1:]] == [
        *[(100, False)] * 2,
        *[(4, False)] * 2,
        (30, True),
    ]
    assert (graph.boundary, graph.cost_model) == (3, "measured")
    assert acsolve.load(write(("\n\n" + LOG.replace("\n", "\r\n")).encode("utf-16"))) == graph


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"ARGS": ["flat"]', '"ARGS": ["flit"]', ":14: tensor 'flit' is used before"),
        ('"TIME": "7"', '"TIME": "soon"', ":9: .*TIME"),
        (', "TIME": "7"', "", ":9: .*no TIME"),
        ('"MUTATE": [0]', '"MUTATE": [3]', "no argument 3"),
        ('"COPY"', '"MOVE"', "unknown instruction 'MOVE'"),
        (LINES[6] + "\n", "", "'a' lacks its MEMORY"),
        ('"MEMORY": "30"', '"MEMORY": "-30"', "negative size"),
        (LOG[LOG.index(LINES[17]) :], "", "cut short"),
        (LOG[-9:], "", "is no instruction"),
    ],
)
def test_a_damaged_log_names_the_cause(old, new, cause, write):
    with pytest.raises(InputError, match=cause):
        acsolve.load(write(LOG.replace(old, new)))
