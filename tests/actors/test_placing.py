"""The router's decisions, without Ray."""

from evoke_dist.actors.router import layout
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.actors.router.scaler import Demand
from evoke_dist.config import Settings
from evoke_dist.telemetry.counters import Counters

NODES = [
    {"NodeID": id, "Alive": True, "NodeManagerAddress": id, "Resources": {"CPU": 8, "GPU": 4}, "Labels": {"team": team}}
    for id, team in zip("abc", ("ours", "theirs", "ours"), strict=True)
]


def engines(running=(), draining=(), **given):
    return sorted(
        layout.engines(layout.usable_nodes(NODES, settings := Settings(**given)), settings, running, draining)
    )


def test_a_deployment_takes_only_the_nodes_and_gpus_that_it_is_given():
    assert len(engines()) == 12
    assert engines(node_labels="team = ours", gpus_per_node=1) == ["engine-a-0", "engine-c-0"]
    assert engines(["engine-c-1"], max_engines=2) == ["engine-a-0", "engine-c-1"]
    assert engines(["engine-c-1"], ["c"], max_engines=1) == ["engine-a-0", "engine-c-1"]  # until its node has gone


def test_a_new_session_follows_its_prefix_unless_that_engine_is_much_busier():
    loads = {"a": 1, "b": 0}
    table = RoutingTable(lambda: loads, Counters())

    def route(name, prefix, tenant="t"):
        table.new_sessions.clear()
        return table.route((tenant, name), None, prefix).engine

    assert route("x/1", b"prefix") == "b"
    loads |= {"a": 0, "b": 1}
    assert [route("x/2", b"prefix"), route("y/1", b"other"), route("x/3", b"prefix", "u")] == ["b", "a", "a"]
    loads["b"] = 5
    assert [route("x/4", b"prefix"), route("x/1", b"prefix")] == ["a", "b"]
    table.unroute(("t", "x/2"))
    assert table.sessions_in("t", "x") == ["x/1", "x/4"]


def test_demand_ignores_a_burst_follows_a_lasting_load_and_falls_late():
    demand = Demand(least=1, most=4, fall_seconds=60, now=0)
    loads = [100] * 3 + [0] * 20 + [20] * 15 + [100] * 15 + [0] * 70
    wanted = [demand.update(load, second) for second, load in enumerate(loads, 1)]
    assert [wanted[at] for at in (22, 37, 52, 100, -1)] == [1, 3, 4, 4, 1]
