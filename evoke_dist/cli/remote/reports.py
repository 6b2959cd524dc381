"""Formats the inspection service's responses as text."""

import time
from collections.abc import Iterable, Sequence

from evoke_client.units import format_bytes, format_count
from evoke_dist.cli.remote import session_map
from evoke_dist.cli.tables import escape, pairs, table
from evoke_dist.transport import inspection_pb2 as pb

_TIERS = ("hot", "warm", "cold", "recomputed")


def cluster(described: pb.Cluster, brief: bool = False) -> str:
    nodes, counters, rates = described.nodes, described.counters, described.hit_rates
    stores = [(_id(n), n.host or "?", n.state, *(list(map(_usage, n.store.tiers)) or "---")) for n in nodes]
    engines = [
        (each.name, _id(node), _usage(each.hot), each.leases, each.queued_requests, each.kernels, _transferred(each))
        for node in nodes
        for each in node.engines
        if each.answers
    ]
    staged, used = (int(counters.get(f"prefetch/{name}", 0)) for name in ("staged", "used"))
    summary: dict[str, object] = {
        "model": ", ".join({f"{e.model} ({e.device}, {e.dtype})" for node in nodes for e in node.engines if e.answers}),
        "all nodes": ", ".join(f"{tier.name} {_usage(tier)}" for tier in described.tiers),
        "blocks needed": ", ".join(f"{rates[tier]:.0%} {tier}" for tier in _TIERS if rates) or "none yet",
        "prefetched": f"{staged:,} blocks, of which {used:,} were used",
        "paying off": f"{counters.get('work/restored_tokens', 0):,.0f} tokens restored, "
        f"which saved about {described.saved_seconds:,.1f} s of prefill, net of the time to restore them",
    }
    if described.HasField("object_store"):
        shipped = described.object_store
        lags = f"logs {shipped.log_lag_seconds:,.1f} s behind, blocks {shipped.block_lag_seconds:,.1f} s"
        size = f"{format_bytes(shipped.used_bytes)} of {format_bytes(shipped.limit_bytes)}"
        summary["object store"] = f"{shipped.url}: {lags}; {size}"
        if shipped.missing_logs:
            summary["recovering"] = f"{format_count(shipped.missing_logs, 'log')} still to be brought back"
    if not brief:
        missing = f"{described.missing_block_replicas:,} of blocks, {described.missing_log_replicas:,} of logs"
        summary["replicas"] = f"{described.replicas} wanted; missing: {missing}"
        for tenant in described.tenants:
            quota = f" of {format_bytes(tenant.quota_bytes)}" * tenant.HasField("quota_bytes")
            cold = f"{format_bytes(tenant.cold_bytes)} in the cold tier; " * tenant.HasField("cold_bytes")
            summary[f"tenant {tenant.name}"] = f"{cold}counts {format_bytes(tenant.stored_bytes)} toward a quota{quota}"
    return _sections(
        table(["node", "host", "state", "warm", "cold", "logs"], stores),
        table(["engine", "node", "hot", "running", "queued", "kernels", "transport"], engines),
        pairs(summary),
        "\n".join(escape(f"error on {node.host}: {error}") for node in nodes for error in node.errors),
        "\n".join(escape(f"error: {error}") for error in described.errors),
    )


def sessions(listed: Sequence[pb.Session]) -> str:
    headers = ["tenant", "session", "tokens", "hot", "budget", "turns", "policy", "codec", "toward quota", "engine"]
    rows = []
    for it in listed:
        sizes = (it.context_tokens, it.hot_tokens, _budget(it), it.turns)
        stored, engine = format_bytes(it.stored_bytes), it.error or it.engine or "-"
        rows.append((it.tenant, it.name, *sizes, it.policy, it.codec, stored, engine, *_about(it).values()))
    return table([*headers, *_about(pb.Session())], rows)


def session(it: pb.Session) -> str:
    title = (
        f"{it.name}: {it.context_tokens:,} tokens in {format_count(it.blocks, 'block')}, "
        f"{format_count(it.turns, 'turn')}; {it.hot_tokens:,} hot, budget {_budget(it)}; "
        f"{it.policy}, {it.codec}; on {it.engine or 'no engine'}"
    )
    return _sections(escape(title), pairs(_about(it)), session_map.draw(it))


def blocks(listed: Sequence[pb.Block]) -> str:
    rows = ((_short_key(b.key), b.source or b.role, b.tokens, b.tier, len(b.replicas), b.text.strip()) for b in listed)
    return table(["key", "source", "tokens", "tier", "replicas", "text"], rows, truncate_last=True)


def block(it: pb.Block) -> str:
    fields: dict[str, object] = {
        "key": it.key,
        "session": it.session,
        "source": (it.source or it.role) + " (pinned)" * it.pinned,
        "tokens": it.tokens,
        "tier": it.tier,
        "codec": it.codec,
        "replicas": ", ".join(f"{r.address} ({r.tier}, {format_bytes(r.size_bytes)})" for r in it.replicas) or "none",
        "use": f"recalled {format_count(it.uses, 'time')}, last seen in turn {it.last_turn}, priority {it.priority:g}",
    }
    if parts := it.score_parts:
        fields["worth"] = f"{sum(parts.values()):.2f} = " + " + ".join(f"{n} {parts[n]:.2f}" for n in sorted(parts))
    return _sections(pairs(fields), "\n".join(map(escape, it.text.strip("\n").split("\n"))))


def explanation(it: pb.Explanation) -> str:
    stats, seconds = it.stats, sorted(it.seconds.items(), key=lambda step: -step[1])
    fields: dict[str, object] = {
        "request": f"{it.request_id}, at {_clock(it.time)}"
        + (f", turn {it.turn}" if it.turn else "")
        + ", not remembered" * (not it.remembered),
        "question": it.question,
        "answer": it.answer,
        "tokens": f"{stats['context_share']:.0%} of {stats['context_tokens']:,.0f} seen; "
        + ", ".join(f"{stats[f'{n}_tokens']:,.0f} {n}" for n in ("restored", "prefilled", "recomputed", "generated")),
        "time, ms": ", ".join(f"{step} {1000 * took:,.0f}" for step, took in seconds)
        + f"; first token after {1000 * stats['first_token_seconds']:,.0f}",
    }
    recalled = ((_short_key(m.key), m.tier, _match(m), _why(m), _excerpt(m)) for m in it.recalled)
    passed_over = ((_short_key(m.key), _match(m), m.reason, _excerpt(m)) for m in it.passed_over)
    evicted = ((_short_key(m.key), f"{m.score:.2f}", _excerpt(m)) for m in it.evicted)
    nothing = "nothing, since all of the session was seen" if stats["context_share"] >= 1 else "nothing"
    recalled_title = f"Recalled: {len(it.recalled) or nothing}"
    evicted_title = f"Evicted to make room, the least worth first: {it.evicted_blocks or 'nothing'}"
    return _sections(
        pairs(fields),
        _titled_table(recalled_title, ["key", "from", "match (meaning + words)", "why"], recalled),
        _titled_table("Passed over:", ["key", "match (meaning + words)", "why"], passed_over) if it.passed_over else "",
        _titled_table(evicted_title, ["key", "worth"], evicted),
        "\n".join(["Prompt:", *map(escape, it.prompt.split("\n"))]) if it.prompt else "",
    )


def event(it: pb.Event) -> str:
    about = f"{it.tenant}/{it.session} " if it.tenant else ""
    return escape(f"{_clock(it.time)} {it.kind:<9} {about}{it.message}" + f" [{it.request_id}]" * bool(it.request_id))


def verification(it: pb.Verification) -> str:
    lines = [f"Checked {it.blocks:,} copies of blocks and {it.logs:,} of logs: {len(it.damage) or 'none'} damaged."]
    lines += [f"Repaired {it.repaired:,}."] * bool(it.repaired)
    lines += [f"Not checked, since it does not answer: the store {store}" for store in it.unchecked_stores]
    lines += [table(["store", "kind", "what"], ((d.store, d.kind, d.what) for d in it.damage))] * bool(it.damage)
    return "\n".join(lines)


def _about(it: pb.Session) -> dict[str, object]:
    """A fork's parent is shown by the last part of its name, since they share the rest."""
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(it.last_use)) if it.last_use else ""
    about = {"last use": used, "user": it.user, "parent": it.parent.rpartition("/")[2], "first words": it.first_words}
    return {name: value or "-" for name, value in about.items()}


def _short_key(key: str) -> str:
    """Abbreviates a block key. It skips the first 16 hex digits, which all blocks of a session share."""
    return key[16:28] or "-"


def _sections(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _titled_table(title: str, headers: list[str], rows: Iterable[Sequence[object]]) -> str:
    return f"{title}\n{table([*headers, 'text'], listed, truncate_last=True)}" if (listed := list(rows)) else title


def _id(node: pb.Node) -> str:
    """Prefers the id of the node's store, because that id survives restarts."""
    return (node.store.id or node.id)[:8]


def _usage(tier: pb.TierUse) -> str:
    return f"{format_bytes(tier.used_bytes)} / {format_bytes(tier.limit_bytes)}"


def _transferred(engine: pb.Engine) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sorted(engine.transports.items())) or "none yet"


def _budget(it: pb.Session) -> str:
    return f"{it.budget:,}" if it.HasField("budget") else "default"


def _match(it: pb.Mention) -> str:
    return f"{it.score:.1f} ({it.meaning:.1f} + {it.words:.1f})" if it.score else "-"


def _why(it: pb.Mention) -> str:
    return it.reason + f" ({', '.join(it.terms)})" * bool(it.terms)


def _excerpt(it: pb.Mention) -> str:
    return f"{it.source}: " * bool(it.source) + it.text.strip()


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))
