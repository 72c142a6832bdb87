"""Random programs of copies, exports, drops, stalls and captures, against a plain model.

The model is a number for each buffer. The rules do only what a correct program may: none
overwrites a borrowed source, or waits behind a stall.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import streamcopy as sc
from streamcopy import _system
from streamcopy.testing import capture, stall
from support.basics import drain, on_thread, pageable_filled, pinned_filled, values_in
from support.consumers import Taken

SIZES = st.sampled_from([16, 150_000])
VALUES = st.integers(0, 255)
STREAMS = st.integers(0, 2)
PICKS = st.integers(0, 1000)


@dataclass
class Buffer:
    array: object
    value: int
    stream: int


class Program(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.streams = [sc.Stream() for _ in range(3)]
        self.stalls = ExitStack()
        self.devices, self.downloads, self.graphs = [], [], []

    def pick(self, number):
        return self.devices[number % len(self.devices)]

    @rule(nbytes=SIZES, value=VALUES, on=STREAMS, pinned=st.booleans(), now=st.booleans())
    def upload_and_spoil_the_source(self, nbytes, value, on, pinned, now):
        source = (pinned_filled if pinned else pageable_filled)(nbytes, value)
        device = sc.to_device(source, self.streams[on], read="now" if now else "auto")
        if now or not pinned:
            source[:] = value ^ 255
        self.devices.append(Buffer(device, value, on))

    @rule(nbytes=SIZES, value=VALUES)
    def reuse_whatever_pinned_memory_is_free(self, nbytes, value):
        pinned_filled(nbytes, value)

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, on=STREAMS)
    def copy_across_streams_and_drop_the_source(self, which, on):
        source = self.devices.pop(which % len(self.devices))
        self.devices.append(Buffer(sc.to_device(source.array, self.streams[on]), source.value, on))

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, value=VALUES, on=STREAMS, batched=st.booleans())
    def overwrite(self, which, value, on, batched):
        target = self.pick(which)
        source = pinned_filled(target.array.nbytes, value)
        if batched:
            sc.copy_batch([target.array], [source], self.streams[on])
        else:
            sc.copy(target.array, source, self.streams[on])
        target.value = value

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, on=STREAMS)
    def download(self, which, on):
        source = self.pick(which)
        host = sc.pinned_empty(source.array.nbytes)
        self.downloads.append((sc.copy(host, source.array, self.streams[on]), host, source.value))

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, on=STREAMS, drop=st.booleans(), on_a_thread_that_ends=st.booleans())
    def hand_over_to_a_reader(self, which, on, drop, on_a_thread_that_ends):
        position, stream = which % len(self.devices), self.streams[on]
        host = sc.pinned_empty(self.devices[position].array.nbytes)

        def consume():
            source = self.devices.pop(position) if drop else self.devices[position]
            taken = Taken(source.array.__dlpack__(stream=stream.handle, max_version=(1, 0)))
            sc.memcpy_async(host.ctypes.data, taken.address, host.nbytes, stream)
            self.downloads.append((sc.keep_alive(stream), host, source.value))

        on_thread(consume) if on_a_thread_that_ends else consume()

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, shared=st.booleans())
    def drop(self, which, shared):
        dropped = self.devices.pop(which % len(self.devices))
        assert not shared or dropped.array.ptr != 0

    @precondition(lambda self: self.devices)
    @rule(which=PICKS, value=VALUES, now=st.booleans())
    def capture_an_overwrite(self, which, value, now):
        if not _system.driver().simulated:  # Building an executable may wait for the GPU.
            self.stalls.close()
        target = self.pick(which)
        stream, source = self.streams[target.stream], pinned_filled(target.array.nbytes, value)
        with capture(stream) as graph:
            sc.copy(target.array, source, stream, read="now" if now else "auto")
        source[:] = value ^ 255
        self.graphs.append((graph, target, value if now else value ^ 255))

    @precondition(lambda self: self.graphs)
    @rule(which=PICKS, close=st.booleans())
    def launch(self, which, close):
        graph, target, value = self.graphs[which % len(self.graphs)]
        if not any(each is target for each in self.devices):
            return  # Another stream may still be reading it.
        # A launch is other code's work, which takes the array as any consumer would.
        target.array.__dlpack__(stream=self.streams[target.stream].handle)
        graph.launch()
        target.value = value
        if close:
            self.graphs.pop(which % len(self.graphs))[0].close()

    @rule(on=STREAMS)
    def start_a_stall(self, on):
        self.stalls.enter_context(stall(self.streams[on], timeout=60))

    @rule()
    def end_the_stalls_and_check(self):
        self.stalls.close()
        for transfer, host, value in self.downloads:
            transfer.wait(60)
            assert host.min() == host.max() == value
        self.downloads.clear()
        for each in self.devices:
            assert values_in(each.array) == {each.value}

    def teardown(self):
        self.end_the_stalls_and_check()
        for stream in self.streams:
            drain(stream)


TestProgram = Program.TestCase
TestProgram.settings = settings(stateful_step_count=40)
