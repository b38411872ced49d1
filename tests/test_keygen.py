"""The keys of a coordinator and its sites."""

import ssl
import stat
import subprocess

import pytest

from files import contents
from processes import only_error


def certificates_in(path):
    return path.read_text().count(ssl.PEM_HEADER)


def test_sites_can_be_added_withdrawn_and_renewed(call, out):
    call("keygen", "--out", out, "--sites", "north,south")
    first = contents(out)
    assert sorted(first) == ["coordinator.pem", "north.pem", "south.pem"]
    assert [certificates_in(out / name) for name in sorted(first)] == [3, 2, 2]

    assert "now trusts north, south and east" in call("keygen", "--out", out, "--sites", "east")
    assert "now trusts north and east" in call("keygen", "--out", out, "--withdraw", "south")
    (out / "north.pem").unlink()
    call("keygen", "--out", out, "--withdraw", "north", "--sites", "north")
    assert certificates_in(out / "coordinator.pem") == 3
    assert contents(out)["north.pem"] != first["north.pem"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o600}


def test_days_limit_every_key_but_a_coordinators(call, out):
    def outlives(name, days):
        words = ["openssl", "x509", "-noout", "-checkend", str(days * 86400), "-in", out / name]
        return subprocess.run(words, capture_output=True, check=False).returncode == 0

    call("keygen", "--out", out, "--days", 30)
    call("keygen", "--out", out, "--days", 30, "--sites", "north")
    for name in ("edge.pem", "cloud.pem", "north.pem"):
        assert outlives(name, 29)
        assert not outlives(name, 31)
    assert outlives("coordinator.pem", 10_000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sites north", "trusts a key for north already; to replace it, add --withdraw north"),
        ("--sites east,north --withdraw north", "north.pem exists, and a key is never replaced"),
        ("--sites east,East", "names East twice"),
        ("--sites ../east", "has the name '../east'"),
        ("--sites Coordinator", "has the name 'Coordinator'"),
        ("--sites " + "x" * 65, "has up to 64"),
        ("--withdraw west", "trusts only north"),
        ("--withdraw north", "with no site"),
        ("--withdraw north --days 3", "--days is for new keys"),
        ("--sites east --days 0", "--days"),
    ],
)
def test_a_refused_request_changes_no_file(call, out, words, message):
    call("keygen", "--out", out, "--sites", "north")
    before = contents(out)
    assert message in only_error(call("keygen", "--out", out, *words.split(), status=2))
    assert contents(out) == before
