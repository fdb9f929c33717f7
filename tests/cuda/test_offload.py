"""Offloading to pinned memory. The null GPU shows no race, so the order is checked apart."""

import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.offload import ops
from acsolve.pytorch.offload.files import File
from acsolve.pytorch.offload.pinned import Pinned
from experiments import card

FAR = {"offload": "4GiB", "offload_bandwidth": "2TB", "chunk": False}


def net_and_batch():
    layers = (nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(6))
    net = nn.Sequential(*layers).cuda()
    return net, lambda x: net(x).square().mean(), torch.zeros(16384, 1024, device="cuda")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_offloading_step_runs_in_its_cap(backend):
    net, loss, x = net_and_batch()
    step = acsolve.compile(loss, peak=500 * MIB, backend=backend, **FAR)
    with card.only_free(515 * MIB), card.without_triton():
        for _ in range(3):
            step(x).backward()
            net.zero_grad()
    assert report(step).plans[0].solution.transfers
    assert card.IS_NULL or acsolve.verify(step, x)


@pytest.mark.parametrize("to_file", [False, True])
def test_the_bytes_come_back(to_file, tmp_path, real_copies):
    device = torch.device("cuda:0")
    far = File(8 * MIB, device, tmp_path) if to_file else Pinned(8 * MIB, device)
    wanted = torch.randint(256, (100_000,), dtype=torch.uint8)
    data, pages = wanted.cuda(), far.take(len(wanted))
    far.send(data, pages)()
    far.fetch(pages, back := torch.empty_like(data))()
    assert torch.equal(back.cpu(), wanted)


class Order(TorchDispatchMode):
    """Vector clocks over streams. It notes each use of memory that no event puts after the last."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.clocks, self.events, self.uses = defaultdict(dict), {}, defaultdict(list)
        self.races, self.copies = [], 0
        for name, note in (("record", self.recorded), ("wait", self.awaited)):
            real = getattr(torch.cuda.Event, name)

            def noting(event, stream, real=real, note=note):
                note(event, self.clocks[stream.cuda_stream])
                return real(event, stream)

            monkeypatch.setattr(torch.cuda.Event, name, noting)

    def recorded(self, event, clock):
        self.events[event] = dict(clock)

    def awaited(self, event, clock):
        clock.update({s: max(n, clock.get(s, 0)) for s, n in self.events[event].items()})

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.copies += func is torch.ops.aten.copy_.default
            for x in tensors((args, result)):
                self.use(x.untyped_storage(), torch.cuda.current_stream().cuda_stream, func)
        return result

    def use(self, storage, stream, what):
        """Sends only read, so compute may read beside them. Any other use must follow the last."""
        address, clock = storage.data_ptr(), self.clocks[stream]
        if not storage.nbytes():
            return
        if storage.is_cuda and not self.uses[address]:
            weakref.finalize(storage, self.freed, address)
        clock[stream] = clock.get(stream, 0) + 1
        reading = what is torch.ops.aten.sin.default
        if not reading and any(clock.get(s, 0) < n for s, n in self.uses[address] if s != stream):
            self.races.append(what)
        if not reading:
            self.uses[address].append((stream, clock[stream]))

    def freed(self, address):
        """The allocator may give it to the next kernel on the stream that computes."""
        clock = self.clocks[torch.cuda.default_stream().cuda_stream]
        self.races += ["free"] * any(clock.get(s, 0) < n for s, n in self.uses.pop(address, ()))


def round_trips(order):
    def forward(_):
        tensor = torch.ones(300_000, device="cuda")
        ticket = ops._send(tensor)
        tensor.sin()
        return ops._free(ticket, tensor)

    far = Pinned(4 * MIB, torch.device("cuda:0"))
    with order:
        for _ in range(2):  # the second uses the pages again
            layout = ([300_000], [1], torch.float32)
            ops._wait(ops._fetch(ops.through(far, forward)([]), *layout)).cos()
    assert order.copies > 4


def test_every_use_follows_its_copy_and_every_free_its_last_use(monkeypatch):
    round_trips(order := Order(monkeypatch))
    assert not order.races


@pytest.mark.parametrize("skipped", ["wait_stream", "_copy"])
def test_that_check_catches_a_missing_wait(monkeypatch, skipped):
    if skipped == "wait_stream":
        monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    else:
        real = Pinned._copy
        monkeypatch.setattr(Pinned, "_copy", lambda *given: real(*given) and (lambda: None))
    round_trips(order := Order(monkeypatch))
    assert order.races


def test_a_host_that_cannot_pin_more_is_named(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    far = Pinned(MIB, torch.device("cuda:0"))
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(acsolve.BudgetError, match="can pin no more"):
        far.take(1000)
