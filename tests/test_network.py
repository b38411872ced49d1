"""Addresses, ports and slow links, on loopback and between network namespaces."""

import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from bench.hosts import ADDRESSES, INTERFACE, can_make_hosts, two_hosts
from bench.ranks import wait
from files import ENDLESS, column, steps_done, write_config
from processes import (
    PATIENCE,
    PROMISED_END,
    Process,
    only_error,
    run_ranks,
    start_ranks,
    train_command,
    wait_until,
)

needs_hosts = pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root")


def listening_addresses(pid):
    files = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(str(link.readlink()))
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in files:
                # The kernel prints an address as 32-bit words in the machine's order.
                words = struct.iter_unpack(">I", bytes.fromhex(row[1].partition(":")[0]))
                packed = b"".join(struct.pack("=I", *word) for word in words)
                addresses.append(ipaddress.ip_address(packed))
    return addresses


def assert_loopback_only(pids):
    addresses = [address for pid in pids for address in listening_addresses(pid)]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


def test_a_local_job_listens_on_loopback_only(job, out):
    with Process(train_command(**job, steps=ENDLESS, nproc=2)) as launcher:
        launcher.wait_for(lambda: steps_done(out) > 0)
        assert_loopback_only(launcher.members())


def test_so_do_ranks_whose_master_is_localhost(job, out):
    with start_ranks([train_command(**job, steps=ENDLESS)] * 2, MASTER_ADDR="localhost") as ranks:
        ranks[0].wait_for(lambda: steps_done(out) > 0)
        assert_loopback_only(rank.pid for rank in ranks)


def test_a_taken_port_is_named_without_waiting_for_the_timeout(job):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        command = train_command(**job, timeout=10 * PATIENCE)
        output = run_ranks([command], status=2, WORLD_SIZE=2, MASTER_PORT=port)
    assert f"port {port} is taken" in only_error(output)


def test_an_ipv6_address_with_its_port(job, out):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as probe:
            port = probe.getsockname()[1]
    except OSError:
        pytest.skip("loopback has no IPv6 address")
    run_ranks([train_command(**job, steps=2)] * 2, MASTER_ADDR=f"[::1]:{port}", MASTER_PORT="")
    assert column(out, "step") == [1, 2]


def test_a_misspelt_interface_lists_the_real_ones(job):
    output = run_ranks([train_command(**job)], status=2, WORLD_SIZE=2, GLOO_SOCKET_IFNAME="l0")
    problem, _, choices = only_error(output).partition("; choose ")
    assert "GLOO_SOCKET_IFNAME 'l0' is not a network interface" in problem
    assert "lo" in choices.replace(",", " ").split()


@needs_hosts
def test_hosts_whose_names_resolve_to_loopback_use_the_route(job, out, tmp_path):
    # As Debian sets a host up: its own name is 127.0.1.1, and only the other knows better.
    (tmp_path / "hosts-0").write_text(f"127.0.1.1 host0\n{ADDRESSES[1]} host1\n")
    (tmp_path / "hosts-1").write_text(f"127.0.1.1 host1\n{ADDRESSES[0]} host0\n")
    script = f"""set -e
        mount --bind "{tmp_path}/hosts-$RANK" /etc/hosts
        hostname host$RANK
        exec env -u GLOO_SOCKET_IFNAME MASTER_ADDR=host0 "$@"
    """
    command = ["unshare", "--mount", "--uts", "sh", "-c", script, "sh"]
    command += train_command(**job, steps=2)
    with two_hosts() as hosts, hosts.start(command, tmp_path) as ranks:
        wait(ranks, PATIENCE)
    for rank, address in enumerate(ADDRESSES):
        assert f"rank {rank} uses interface {INTERFACE} ({address})" in ranks[rank].log.read_text()
    assert "2 ranks on 2 hosts" in ranks[0].log.read_text()
    assert column(out, "step") == [1, 2]


@needs_hosts
def test_a_cut_link_ends_both_hosts_and_each_names_the_other(job, out, tmp_path):
    command = train_command(**job, steps=ENDLESS)
    with two_hosts() as hosts, hosts.start(command, tmp_path) as ranks:
        wait_until(lambda: steps_done(out) > 0, ranks[0].log.read_text)
        hosts.run(1, f"ip link set {INTERFACE} down")
        wait_until(
            lambda: all(rank.status() == 1 for rank in ranks), ranks[0].log.read_text, PROMISED_END
        )
    for rank, other in ((0, 1), (1, 0)):
        assert f"lost rank {other} " in only_error(ranks[rank].log.read_text())


@needs_hosts
def test_a_transfer_that_outlasts_the_timeout_is_no_stall(job, out, tmp_path):
    # The gradient is one bucket of 2 MB. Half of it takes 8 s, once to be summed and once back.
    timeout = 6
    write_config(job["model"], vocab_size=16000, tie_word_embeddings=True)
    command = train_command(**job, steps=1, timeout=timeout)
    with two_hosts(megabits=1) as hosts, hosts.start(command, tmp_path) as ranks:
        wait(ranks, PATIENCE)
        sent = min(hosts.sent_bytes())
    # The step waits for the first half. The second belongs to the update, which follows it.
    assert column(out, "wait_seconds")[0] > timeout
    assert sent > 2e6
