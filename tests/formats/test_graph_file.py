import gzip
import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

import acsolve
from acsolve import InputError, analysis
from acsolve.formats import text
from acsolve.solvers.conformance.graphs import plain_graph, training_graph

# Users have files like this one. It must never be changed.
FORMAT_1 = Path(__file__).parent / "data" / "graph-format-1.json"


def test_a_format_1_file_keeps_loading():
    graph = acsolve.load(FORMAT_1)
    plain, recorded = acsolve.simulate(graph, range(4)), analysis.score_recorded(graph)
    assert (plain.peak_bytes, plain.saved_bytes, graph.parameter_bytes) == (134, 110, 16)
    assert (recorded.saved_bytes, recorded.extra_cost) == (10, 0.3)
    assert (graph.name, graph.budget_range) == ("two layers", (10, 110))
    assert (graph.ops[0].source, graph.ops[1].pinned) == ("model.py:3", "random")


@pytest.mark.parametrize("make", [training_graph, plain_graph])
def test_what_is_saved_loads_back_equal(make, tmp_path):
    for seed in range(10):
        graph = make(seed, large=True)
        graph.save(tmp_path / "graph.json")
        assert acsolve.load(tmp_path / "graph.json") == graph


@pytest.mark.parametrize(
    "save",
    [
        lambda content: content.encode("utf-8-sig"),
        lambda content: content.encode("utf-16"),
        lambda content: content.encode("utf-16-be"),
        lambda content: content.encode("utf-32"),
        lambda content: content.encode("cp1252"),
        lambda content: f"\n\n{content}\n\n".replace("\n", "\r\n").encode(),
        lambda content: content.replace('": 1', '": 1.0', 1).replace('": 100,', '": 1e2,').encode(),
        lambda content: gzip.compress(content.encode()),
        lambda content: json.dumps(json.loads(content), sort_keys=True).encode(),
    ],
)
def test_however_it_was_saved_it_reads_the_same(save, write):
    content = FORMAT_1.read_text().replace("two layers", "deux étages")
    graph = acsolve.load(write(save(content)))
    assert graph.name == "deux étages"
    assert graph == acsolve.load(write(content))


def test_a_file_cut_anywhere_is_refused_with_its_name(write):
    content = FORMAT_1.read_text().rstrip()
    for end in range(1, len(content), 37):
        path = write(content[:end])
        with pytest.raises(InputError, match=r"file:\d+: JSON is cut short"):
            acsolve.load(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 3', "format 3 is newer .* upgrade acsolve"),
        ('"format": 1', '"format": "1"', "not a version number"),
        ('"reads": [0, 1]', '"reads": [0, 6]', "cyclic .* 'mm' needs 'back'"),
        ('"reads": [0, 1]', '"reads": [0, 7]', "buffer 7, which does not exist"),
        ('"size": 100, "kind"', '"size": -1, "kind"', "negative size"),
        ('"size": 100, "kind"', '"size": "big", "kind"', r"buffers\[2\].size"),
        ('"size": 100, "kind"', f'"size": {2**63 - 1}, "kind"', r"limit of 2\*\*63"),
        ('"cost": 30,', '"cost": 30,,', "file:20: JSON is malformed"),
        ("[0, 1, 2, 0, 3]", "[0, 1, 1, 2, 3]", "recorded plan .* 'drop' runs twice"),
        ("acsolve.graph", "something.else", "is JSON, but not a graph file"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(old, new, cause, write):
    path = write(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause) as caught:
        acsolve.load(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"\x80\x04\x95\x10\x00\x00\x00cos\nsystem\n", "neither text nor gzip"),
        (b"// a comment\n{}", "file:1: JSON is malformed"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"a":' * 10**5 + b"1" + b"}" * 10**5, "nested too deeply"),
        (gzip.compress(FORMAT_1.read_bytes())[:-30], "gzip data is cut short"),
    ],
    ids=["empty", "pickle", "comment", "lists", "objects", "gzip"],
)
def test_other_files_are_refused(content, cause, write):
    with pytest.raises(InputError, match=cause):
        acsolve.load(write(content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: cannot be read: No such file"):
        acsolve.load(tmp_path / "absent")


def test_the_size_limit_holds_after_decompression(write):
    path = write(gzip.compress(b" " * 3 * 2**20))
    with pytest.raises(InputError, match="limit of 2 MiB"):
        text.read_json(path, limit=2 * 2**20)


def test_stored_costs_cannot_be_replaced():
    assert acsolve.load(FORMAT_1, cost="flops").cost_model == "flops"
    with pytest.raises(InputError, match="has costs of its own"):
        acsolve.load(FORMAT_1, cost="h100")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[FORMAT_1.read_bytes()], daemon=True).start()
    assert acsolve.load(pipe) == acsolve.load(FORMAT_1)


@pytest.mark.parametrize("key", ["pinned", "kept", "boundary", "budget_range", "budget"])
def test_a_misspelt_key_is_named(key, write):
    path = write(FORMAT_1.read_text().replace(f'"{key}":', f'"{key}s":', 1))
    with pytest.warns(UserWarning, match=f"file: ignored the unknown keys '{key}s' in"):
        acsolve.load(path)


@pytest.mark.parametrize("start", [b"[", b'{"kind": "acsolve.graph", "graph": {"ops": ['])
def test_a_small_file_that_expands_to_many_values_is_refused_in_little_memory(start, write):
    """It expands to 195 MB, which would parse to more than 4 GB."""
    path = write(gzip.compress(start) + gzip.compress(b"{}," * 10**6) * 65)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of 8,000,000 JSON values"):
            acsolve.load(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
