"""Today's edge and cloud each talk with a recording of the other from release 0.1.0.

The real site must send what the release sent in its place: the same kinds of message in the same
order on each stream, with the same lengths. Handshakes and plans must match byte for byte, except
that a handshake may end with one more word, and computed values must match within a tolerance.
Values that depend on the clock or on memory need only be valid.
"""

import json
import math
import re
import socket
import struct

import pytest
import torch
from safetensors.torch import load_file

from files import read_metrics, saved_steps
from processes import FARSPAN, Process, flags, free_port
from recorder import frames_of, messages_of, stream_of
from released import FIXTURES, HELD_OUT, MODEL, ROWS, copy_keys, pinned
from replay import play_cloud, play_edge

LINK = FIXTURES / "link-v1"
TOLERANCE = 1e-4
# The edge's command and the link's wire in each recorded conversation.
CONVERSATIONS = {
    "train-exact": ("train", "exact"),
    "lora-int8": ("train", "int8"),
    "eval-fp8": ("eval", "fp8"),
    "eval-bf16": ("eval", "bf16"),
}

MOVES = 6  # forward and backward through the edge's front, the cloud and the edge's back
WIRES = ("grad", "weight", "activation")
STEP_SLOTS = [
    *("norm", "supervised", "stop", "loss", "wait", "sent", "saved", "peak", "state", "kept"),
    *(f"{wire} {figure}" for wire in WIRES for figure in ("error", "signal", "bytes")),
    "room",
    *(f"{time} {move}" for time in ("compute", "departure", "arrival") for move in range(MOVES)),
]
# The other exchanges of numbers, by their count of slots.
SLOTS = {
    len(slots): slots
    for slots in (
        STEP_SLOTS,
        ["pair id", "minus the pair id", "has a checkpoint", "new pair id"],
        ["step", "minus the step", "has saved twice"],
        ["barrier"],
    )
}
FROM_THE_CLOCK = re.compile(r"wait|(compute|departure|arrival) \d")
# These measure the implementation and the machine, so only their sign is compared.
MEASURED = re.compile(r"saved|peak|state|kept|room|\w+ (error|signal)")


def recording(conversation, site):
    return (LINK / conversation / f"from-{site}.bin").read_bytes()


def tensor_of(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype).float()


def decode(body, wire):
    """A message's values, and for each the distance to the next value that the wire can hold."""
    if wire == "exact":
        return tensor_of(body, torch.float32), 0
    if wire == "bf16":
        values = tensor_of(body, torch.bfloat16)
        return values, values.abs() / 2**7
    values, spacings = [], []
    for start in range(0, len(body), 4 + 128):
        (scale,), codes = struct.unpack_from("<f", body, start), body[start + 4 : start + 4 + 128]
        if wire == "int8":
            values.append(tensor_of(codes, torch.int8) * scale / 127)
            spacings.append(torch.full([len(codes)], scale / 127))
        else:
            values.append(tensor_of(codes, torch.float8_e4m3fn) * scale / 448)
            spacings.append(values[-1].abs() / 2**3)
    return torch.cat(values), torch.cat(spacings)


def check_values(actual, expected, wire):
    """On another CPU, a value near a rounding boundary may take the next code. Few are so near."""
    (values, _), (recorded, spacing) = decode(actual, wire), decode(expected, wire)
    errors = (values - recorded).abs()
    tolerance = TOLERANCE * recorded.abs().max()
    assert (errors <= spacing + tolerance).all(), f"the largest error is {errors.max()}"
    assert (errors > tolerance).sum() <= 3


def check_agenda(actual, expected):
    """The depth tuner chooses the lags from measured times, and the rest is fixed."""
    start, end = 2 * 8, (2 + MOVES) * 8
    assert actual[:start] + actual[end:] == expected[:start] + expected[end:]
    lags = list(struct.unpack(f"<{MOVES}Q", actual[start:end]))
    assert lags == sorted(lags)
    assert lags[-1] <= 2**32


def check_numbers(actual, expected):
    pairs, recorded_pairs = (list(struct.iter_unpack("<2d", body)) for body in (actual, expected))
    slots = zip(SLOTS[len(recorded_pairs)], pairs, recorded_pairs, strict=True)
    for slot, (present, value), (was_present, recorded) in slots:
        assert present == was_present, slot
        if not present:
            assert value == 0, slot
        elif slot == "new pair id":
            assert value.is_integer(), slot
            assert 0 < value < 2**32, slot
        elif FROM_THE_CLOCK.fullmatch(slot):
            assert 0 <= value < math.inf, slot
        elif MEASURED.fullmatch(slot):
            assert (value > 0, value < 0) == (recorded > 0, recorded < 0), slot
        else:
            assert value == pytest.approx(recorded, rel=TOLERANCE), slot


def spans_of(trace):
    """The start, the length and the name of each span of a one-rank cloud's trace."""
    spans = [re.fullmatch(r"\d+ [0-3] (\d+) (\d+) (.+)", line) for line in trace.splitlines()]
    assert spans
    assert all(spans), trace
    return [(int(span[1]), int(span[2]), span[3]) for span in spans]


def check_message(kind, actual, expected, wire):
    if kind == "trace":  # its times, and so its length, depend on the clock
        assert any(length > 0 for _, length, _ in spans_of(actual.decode()))
    elif kind == "handshake":
        # The release reads pairs of words, and ignores one last word that has no partner.
        assert actual[: len(expected)].decode() == expected.decode()
        assert len(expected.split()) % 2 == 0
        assert re.fullmatch(rb"(\S+\n)?", actual[len(expected) :])
    else:
        assert len(actual) == len(expected)
        if kind == "plan":
            check_agenda(actual, expected)
        elif kind == "statistics":
            check_numbers(actual, expected)
        else:
            check_values(actual, expected, "exact" if kind == "weights" else wire)


def assert_sends_the_same(frames, conversation, site):
    for stream in range(3):
        actual = stream_of(frames, stream)
        expected = stream_of(frames_of(recording(conversation, site)), stream)
        assert [kind for kind, _ in actual] == [kind for kind, _ in expected]
        for index, ((kind, body), (_, recorded)) in enumerate(zip(actual, expected, strict=True)):
            print(f"stream {stream}, message {index}: {kind}")  # pytest shows these on a failure
            check_message(kind, body, recorded, CONVERSATIONS[conversation][1])


def assert_metrics(out, expected):
    for line, values in zip(read_metrics(out), expected, strict=True):
        assert {field: line[field] for field in values} == pytest.approx(values, abs=TOLERANCE)


@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_the_cloud_serves_a_released_edge(conversation, tmp_path, out):
    keys, port = copy_keys(tmp_path), free_port()
    options = flags(listen=f"127.0.0.1:{port}", key=keys / "cloud.pem", model=MODEL, out=out)
    with Process([*FARSPAN, "cloud", *options, "--threads", 1]) as cloud:
        frames = play_edge(recording(conversation, "edge"), cloud, port, keys / "edge.pem")
        cloud.finish()
    assert_sends_the_same(frames, conversation, "cloud")
    if CONVERSATIONS[conversation][0] == "train":
        expected = pinned(LINK / conversation)
        assert_metrics(out, expected["cloud"])
        assert saved_steps(out) == expected["saved_steps"]


@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_the_edge_uses_a_released_cloud(conversation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the jobs name their outputs by relative paths
    keys, folder, command = copy_keys(tmp_path), LINK / conversation, CONVERSATIONS[conversation][0]
    data = {"data": ROWS, "eval_data": HELD_OUT} if command == "train" else {"data": HELD_OUT}
    recorded = recording(conversation, "cloud")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = {"cloud": f"127.0.0.1:{listener.getsockname()[1]}", "key": keys / "edge.pem"}
        options = flags(config=folder / "job.toml", model=MODEL, **data, **link, threads=1)
        with Process([*FARSPAN, command, *options]) as edge:
            frames = play_cloud(recorded, edge, listener, keys / "cloud.pem")
            output = edge.finish()
    assert_sends_the_same(frames, conversation, "edge")

    expected = pinned(folder)
    if command == "eval":
        printed = [float(number) for number in re.findall(r"\d+\.\d+", output)]
        assert pytest.approx(expected["loss"], abs=TOLERANCE) in printed
        return
    assert_metrics(tmp_path / "out", expected["edge"])
    assert "initial_eval_loss" not in read_metrics(tmp_path / "out")[0]
    assert saved_steps(tmp_path / "out") == expected["saved_steps"]
    model = load_file(tmp_path / "out/model/model.safetensors")
    torch.testing.assert_close(
        model, load_file(folder / "model.safetensors"), rtol=0, atol=TOLERANCE
    )
    for trace in messages_of(frames_of(recorded)).get("trace", []):
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        shown = {(event.get("ts"), event.get("dur"), event["name"]) for event in events}
        assert set(spans_of(trace.decode())) <= shown


def test_an_edge_that_wants_int4_gives_a_released_cloud_int8_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys, conversation = copy_keys(tmp_path), "lora-int8"
    job = {"config": LINK / conversation / "job.toml", "data": ROWS, "eval_data": HELD_OUT}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = {"cloud": f"127.0.0.1:{listener.getsockname()[1]}", "key": keys / "edge.pem"}
        options = flags(**job, model=MODEL, **link, threads=1, activation_wire="int4")
        with Process([*FARSPAN, "train", *options]) as edge:
            frames = play_cloud(
                recording(conversation, "cloud"), edge, listener, keys / "cloud.pem"
            )
            assert "plain int8 blocks in place of int4" in edge.finish()
    assert_sends_the_same(frames, conversation, "edge")
