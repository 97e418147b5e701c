"""Framing, round trips, silence, and a host that lies."""

import asyncio
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import LabError
from agent.core.errors import LinkLost
from agent.core.profile import parse_profile
from agent.core.run import Placement, Run
from agent.core.settings import Settings
from agent.hosts import channel
from agent.hosts.client import HostClient
from agent.hosts.transports.base import Pipe
from agent.results.records import read_records
from agent.runs import download
from agent.worker import protocol

HEADERS = st.dictionaries(st.text().filter(lambda key: key != "event"), st.none() | st.integers() | st.text())


@given(st.lists(st.tuples(HEADERS, st.binary())), st.integers(1, 50))
def test_frames_survive_being_cut_anywhere(sent, step):
    data, decoder = b"".join(protocol.encode(*frame) for frame in sent), protocol.Decoder()

    assert [frame for at in range(0, len(data), step) for frame in decoder.feed(data[at : at + step])] == sent


@given(st.binary() | HEADERS.map(lambda header: json.dumps(header).encode()))
def test_a_header_is_accepted_only_if_it_is_an_object(header):
    expected = None
    with contextlib.suppress(ValueError):
        expected = json.loads(header)
    decoded = protocol.Decoder().feed(len(header).to_bytes(4) + bytes(4) + header + protocol.END)

    if isinstance(expected, dict):
        assert list(decoded) == [(expected, b"")]
    else:
        with pytest.raises(protocol.FrameError):
            list(decoded)


@pytest.mark.parametrize("header", [b"[]", b'{"event": []}', b'{"error": %b}' % (b"[" * 500 + b"]" * 500)], ids=len)
def test_a_header_that_its_reader_would_trip_on_is_refused(header):
    with pytest.raises(protocol.FrameError):
        list(protocol.Decoder().feed(len(header).to_bytes(4) + bytes(4) + header + protocol.END))


def test_an_oversized_frame_is_refused_before_it_is_buffered():
    with pytest.raises(protocol.FrameError):
        list(protocol.Decoder().feed(b"\x01" * 8))


def test_stray_text_is_skipped_between_frames_and_never_taken_for_data():
    frame, text = protocol.encode({"id": 1}, bytes(20)), "\x1b[1m有更新\r\n".encode()
    assert list(protocol.Decoder().feed(text + frame + text + frame)) == [({"id": 1}, bytes(20))] * 2

    for at in range(1, len(frame)):
        with contextlib.suppress(protocol.FrameError):
            assert not next(protocol.Decoder().feed(frame[:at] + text + frame[at:] + frame), None)


@given(st.binary() | st.text('{}[]":,typefindgarowNaN 1').map(str.encode))
def test_a_bad_record_costs_only_itself(tmp_path_factory, junk):
    folder = tmp_path_factory.mktemp("records")
    (folder / "records.jsonl").write_bytes(junk + b'\n{"type": "gate", "name": "g", "passed": false}\n{"type": "fi')

    records = read_records(folder)

    assert [gate.passed for gate in records.gates] == [False]
    assert records.unreadable >= 1


class ScriptedHost:
    """The far end of a pipe, which answers the first request with the given frames."""

    def __init__(self, *replies):
        self.stdout, self.replies = asyncio.StreamReader(), replies
        self.channel = channel.Channel(Pipe(self, self.stdout, asyncio.StreamReader(), self.drain), "liar")

    def write(self, data):
        for header, body in self.replies:
            self.stdout.feed_data(protocol.encode({"id": 0, **header}, body))

    async def drain(self):
        pass

    async def sync(self, folder):
        run = Run.model_construct(id="x", placement=Placement(endpoint="", workdir=""))
        try:
            return await download.sync(
                HostClient(self.channel, parse_profile("local", {})),
                run,
                folder,
                Settings(max_fetch_mib=1),
                False,
                print,
                print,
            )
        finally:
            await self.channel.close()


def file(name, body=b"x"):
    return {"event": "file", "name": name, "first": True, "last": True}, body


async def test_no_file_name_leads_outside_the_runs_folder(tmp_path):
    folder = tmp_path / "runs/x"
    folder.mkdir(parents=True)
    names = ["../run.json", "../../../out", str(tmp_path / "out"), "a/../../b", "", "nul\0", "x" * 999, "good/under"]

    status = await ScriptedHost(file("good"), *map(file, names), ({"result": {"state": "succeeded"}}, b"")).sync(folder)

    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [folder / "files/good"]
    assert status.left_count == len(names)


@pytest.mark.parametrize(
    "frame",
    [
        file("big", bytes(2**21)),
        ({"event": "stream", "name": "../log.txt", "offset": 0}, b"x"),
        ({"event": "stream", "name": "log.txt", "offset": 2**40}, b"x"),
        ({"result": {"state": "glorious"}}, b""),
    ],
)
async def test_nonsense_from_a_host_is_refused(tmp_path, frame):
    with pytest.raises(LabError) as raised:
        await ScriptedHost(frame).sync(tmp_path)

    assert raised.value.kind == "protocol"
    assert not any(tmp_path.iterdir())


async def test_a_silent_link_counts_as_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_S", 0.05)

    with pytest.raises(LinkLost, match="silent"):
        await ScriptedHost().sync(tmp_path)
