import contextlib
import random
import signal

import pytest

from bridge_client import BridgeError
from bridge_client._protocol.signals import parse_signal
from bridge_client._protocol.text import printable
from bridge_client._storage import mounts
from bridge_client.scontrol import expand
from host_agent.settings import format_duration, parse_duration, parse_run_id, parse_statuses

DURATIONS = {
    **{"90s": 90, "5m": 300, "1h30m": 5400, "1h 30m": 5400, " 2 Min ": 120, "1.5h": 5400, ".5s": 0.5, "2 days": 172800},
    **{"0": 0, "1:30": 90, "01:00:00": 3600, "1-12": 129600, "1-0:30": 88200, "1-00:00:01": 86401},
}


@pytest.mark.parametrize("text", DURATIONS)
def test_durations(text):
    assert parse_duration(text) == DURATIONS[text]


@pytest.mark.parametrize(
    "text", ["90", "", "-5s", "5x", "s", "1:2:3:4", "nan s", "1e3s", "5ms", "1s" * 100_000], ids=len
)
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="give it a unit"):
        parse_duration(text)


def test_a_spelled_duration_reads_back():
    draw = random.Random(3)
    for seconds in (10 ** draw.uniform(-3, 6) for _ in range(5000)):
        assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=0.5)


@pytest.mark.parametrize("text", ["USR1", "SIGUSR1", "usr1", " sigUsr1 ", str(int(signal.SIGUSR1)), signal.SIGUSR1])
def test_signals(text):
    assert parse_signal(text) is signal.SIGUSR1


@pytest.mark.parametrize("text", ["USR3", "", "0", "999", "KILL", "9", "-10", None])
def test_what_is_no_signal(text):
    with pytest.raises(ValueError, match="USR1"):
        parse_signal(text)


def test_statuses():
    assert parse_statuses("3, 99 130-132") == {3, 99, 130, 131, 132}
    for text in ("0", "256", "5-3", "x"):
        with pytest.raises(ValueError, match="from 1 to 255"):
            parse_statuses(text)


def test_random_text_gets_a_value_or_a_clear_error():
    draw, accepted = random.Random(4), 0
    for _ in range(20_000):
        text = "".join(draw.choices("0159:-,. hms[]/a\n²٣\x1b", k=draw.randrange(7)))
        assert printable(text).isprintable()
        for parse in (parse_duration, parse_signal, parse_statuses, parse_run_id, expand):
            try:
                parse(text)
                accepted += 1
            except (ValueError, BridgeError) as error:
                assert ";" in str(error), (parse, text)
        with contextlib.suppress(ValueError):
            assert "/" not in parse_run_id(text) and parse_run_id(text).strip(".")
    assert accepted > 1000


def test_host_lists():
    assert expand("gpu[08-10,3],login") == ["gpu08", "gpu09", "gpu10", "gpu3", "login"]
    assert expand("r[1-2]n[1-2]-ib") == ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib"]
    for text in ("", "a[1", "a[3-1]", "a[x]", "a[0-999999999]", "a[0-9999][0-9999]"):
        with pytest.raises(BridgeError):
            expand(text)


def test_the_mount_that_holds_a_path():
    table = "".join(
        f"1 1 0:1 / {point} rw shared:1 - {kind} source rw\n"
        for point, kind in [("/a\\040b", "nfs"), ("/", "overlay"), ("/x/y", "nfs"), ("/x", "tmpfs"), ("/x/z", "lustre")]
    )
    assert mounts.mount_of("/a b/c", table) == ("/a b", "nfs")
    assert mounts.mount_of("/a bc", table) == ("/", "overlay")
    assert mounts.mount_of("/x/y/hidden", table) == ("/x", "tmpfs")
    assert mounts.mount_of("/x/z", table) == ("/x/z", "lustre")
