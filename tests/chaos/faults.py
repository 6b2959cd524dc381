"""Each fault does its harm, lets it last, and undoes what an operator would. The service must do the rest."""

import contextlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from evoke_dist.transport import inspection_pb2 as pb
from tests.ray_up.hosts import Host, run
from tests.rig import damage_free_pages, until

POISON = b"\xff" * 64  # as KV it is NaNs, which would fail the request that used them
TREE_PAGES = (b"\0\0\1\0", b"\0\0\2\0")  # what follows the number of one of LMDB's branches and leaves
SHIPPED_SECONDS = 3  # a lag below this is the usual one


def actor(site, random, kind):
    host = site.head if kind == "Router" else random.choice(site.hosts)
    return until(lambda: host.processes(f"ray::{kind}"))[0]


def kill(kind):
    def fault(site, random, load):
        (process := actor(site, random, kind)).kill()
        psutil.wait_procs([process], 2)

    return fault


def freeze(kind):
    def fault(site, random, load):
        (process := actor(site, random, kind)).suspend()
        time.sleep(random.choice([1, 3, 7, 13]))  # a store's deadline is 5 s, and the router gives up after 10
        process.resume()

    return fault


def cut_link(site, random, load):
    run("ip", "link", "set", (host := random.choice(site.workers)).link, "down")
    time.sleep(random.choice([1, 3, 7]))
    run("ip", "link", "set", host.link, "up")
    until(lambda: site.states() == ["up"] * 3 or not host.processes("ray::StoreActor"), 90)
    if not host.processes("ray::StoreActor"):  # Ray has given the node up
        host.kill()
        site.join(host)


def slow_link(site, random, load):
    link, rate = random.choice(site.workers).link, random.choice(["256kbit", "1mbit", "8mbit"])
    run("tc", "qdisc", "add", "dev", link, "root", "tbf", "rate", rate, "burst", "16k", "latency", "400ms")
    time.sleep(random.choice([2, 5]))
    run("tc", "qdisc", "delete", "dev", link, "root")


def fill_disk(site, random, load):
    filler = random.choice(site.hosts).home / "data" / "filler"
    with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(1 << 20)):
            pass
    time.sleep(random.choice([2, 5]))
    filler.unlink()


def damage(what, how):
    def fault(site, random, load):
        host = random.choice(site.hosts)
        path = host.home / "data" / "store-0" / what / "data.mdb"
        if what == "warm":
            descriptors = Path(f"/proc/{host.processes('ray::StoreActor')[0].pid}/fd")
            path = next(each for each in descriptors.iterdir() if "evoke-warm" in os.path.realpath(each))
        with path.open("r+b", buffering=0) as file:
            how(file, random, path.stat().st_size)
        time.sleep(1.5)  # for the sessions to run into it
        until(lambda: repaired(site), 180, "the damage to be repaired")

    return fault


def flip(file, random, size_bytes, offsets=None):
    for offset in offsets or [random.randrange(size_bytes - len(POISON)) for _ in range(20)]:
        flipped = bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << random.randrange(8)])
        os.pwrite(file.fileno(), random.choice([flipped, POISON]), offset)


def break_pages(file, random, size_bytes):
    """Flips at random nearly always land in values. These land in the headers of the trees' own pages."""
    starts = [at for at in range(0, size_bytes, 4096) if os.pread(file.fileno(), 4, at + 8) in TREE_PAGES]
    flip(file, random, size_bytes, [random.choice(starts) + random.randrange(32) for _ in range(10)])
    if random.random() < 0.5:
        damage_free_pages(Path(file.name))


def truncate(file, random, size_bytes):
    file.truncate(random.randrange(size_bytes))


def repaired(site):
    with contextlib.suppress(Exception):  # the store may be restarting
        found = site.operator.call("Repair", pb.Empty(), 60)
        return not found.damage and not found.unchecked_stores


def lose_node(site, random, load):
    (host := random.choice(site.workers)).kill()
    load.wait_for_every_session()
    site.join(host)


def lose_two_nodes_for_good(site, random, load):
    """The head goes on alone from the object store. Then two new nodes with empty disks join."""
    until(lambda: site.shipping()[0] < SHIPPED_SECONDS, what="shipping to keep up")
    with load.losing_last_seconds(), ThreadPoolExecutor() as threads:
        list(threads.map(Host.kill, site.workers))
    for host in site.workers:
        shutil.rmtree(host.home / "data" / "store-0")
    load.wait_for_every_session()
    with ThreadPoolExecutor() as threads:
        list(threads.map(site.join, site.workers))


def harm_object_store(state, values, is_reported):
    """Every session must go on while it lasts, the lag must show it, and shipping must catch up afterwards."""

    def shows(site):
        lag_seconds, errors = site.shipping()
        return lag_seconds > SHIPPED_SECONDS and (errors or not is_reported)

    def fault(site, random, load):
        setattr(site.gateway, state, random.choice(values))
        time.sleep(random.choice([1, 3, 13]))  # an owner stops writing after 10 s without an answer
        until(lambda: shows(site), what="the lag to show")
        load.wait_for_every_session()
        setattr(site.gateway, state, 0)
        until(lambda: site.shipping()[0] < SHIPPED_SECONDS, what="shipping to catch up")

    return fault


def drain_and_return(site, random, load):
    """Every log's group changes twice, while the sessions go on."""
    node = random.choice(site.workers).address
    list(site.operator.stream("Drain", pb.DrainRequest(node=node)))
    load.wait_for_every_session()
    list(site.operator.stream("Drain", pb.DrainRequest(node=node, undo=True)))


def restart_all(site, random, load):
    with load.interrupted():
        for host in site.hosts:
            host.kill()
    site.start()
    load.resume()


FAULTS = {  # and how often each comes in a long run
    "kill a store": (kill("StoreActor"), 10),
    "kill an engine": (kill("EngineActor"), 5),
    "kill the router": (kill("Router"), 8),
    "freeze a store": (freeze("StoreActor"), 7),
    "freeze an engine": (freeze("EngineActor"), 6),
    "freeze the router": (freeze("Router"), 5),
    "cut a link": (cut_link, 7),
    "slow a link": (slow_link, 8),
    "fill a disk": (fill_disk, 8),
    "flip bytes in RAM": (damage("warm", flip), 9),
    "flip bytes of blocks": (damage("blocks", flip), 9),
    "flip bytes of logs": (damage("logs", flip), 7),
    "break the structure of logs": (damage("logs", break_pages), 6),
    "truncate blocks": (damage("blocks", truncate), 4),
    "truncate logs": (damage("logs", truncate), 3),
    "slow the object store": (harm_object_store("delay_seconds", [3, 7], is_reported=False), 5),
    "cut the object store off": (harm_object_store("is_absent", [True], is_reported=True), 5),
    "fill the object store": (harm_object_store("is_full", [True], is_reported=True), 5),
    "drain a node and take it back": (drain_and_return, 4),
    "lose a node": (lose_node, 3),
    "lose two of three nodes for good": (lose_two_nodes_for_good, 2),
    "restart everything": (restart_all, 1),
}
