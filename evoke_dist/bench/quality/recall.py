"""How many of 20 similar facts the model retrieves from 12,000 tokens of prose and of chat, and harder cases."""

import statistics
from collections.abc import Sequence

from evoke_client import Client, Session
from evoke_client.api.results import Progress
from evoke_dist.bench import corpus
from evoke_dist.bench.quality import file_questions, hard_questions, memory
from evoke_dist.bench.report import Bar, Report, ShowProgress, fresh_service, setting, token_counter

FACTS = 20
_POLICIES = ("evoke", "streaming")


def run(model: str, seeds: Sequence[int], tokens: int, budget: int, hard: bool, show: ShowProgress) -> Report:
    count_tokens = token_counter(model)
    runs = [(kind, seed) for kind in ("prose", "chat") for seed in seeds]
    with fresh_service(model) as client:
        report = Report(f"Facts found, of {FACTS}, at a budget of {budget:,} ({setting(client)})")
        framing_tokens = []
        for done, (kind, seed) in enumerate(runs):
            show(Progress(f"Planting and asking: {kind}, seed {seed}", done, len(runs)))
            facts, session = corpus.facts(seed, FACTS), client.session(f"{kind}-{seed}", budget)
            if kind == "prose":
                session.add(corpus.prose(seed, tokens, count_tokens, [fact.statement for fact in facts]), "reference")
            else:
                for said, answered in corpus.chat(seed, tokens, count_tokens, facts):
                    session.add(said, role="user")
                    session.add(answered, role="assistant")
            row: dict[str, object] = {"text": kind, "seed": seed, "tokens": session.info().context_tokens}
            for policy in _POLICIES:
                session = client.session(session.name, policy=policy)
                replies = {fact: session.ask(fact.question, max_tokens=32, remember=False) for fact in facts}
                row[policy] = sum(fact.is_in(reply.text) for fact, reply in replies.items())
                if policy == "evoke":
                    stats = {fact: reply.stats for fact, reply in replies.items()}
                    row["most prefilled"] = max(each.prefilled_tokens for each in stats.values())
                    row["recomputed"] = sum(each.recomputed_tokens for each in stats.values())
                    row["peak hot"] = max(each.peak_hot_tokens for each in stats.values())
                    framing_tokens += [each.prefilled_tokens - count_tokens(f.question) for f, each in stats.items()]
            report.rows.append(row)
            session.delete()
        for kind in ("prose", "chat"):
            found = statistics.mean(row["evoke"] for row in report.rows if row["text"] == kind)
            report.bars.append(Bar(f"mean facts found in {kind}", found, 18))
        report.bars.append(Bar("tokens recomputed", sum(row["recomputed"] for row in report.rows), 0, at_least=False))
        report.bars.append(Bar("framing tokens prefilled with a question", max(framing_tokens), 24, at_least=False))
        if hard:
            show(Progress("Asking harder questions"))
            for score in hard_questions.run(client, seeds[0], tokens, budget, count_tokens):
                report.rows.append({f"found, of {FACTS}": score.kind, "plain recall": score.plain, "evoke": score.ours})
                report.bars.append(Bar(f"gain over plain recall, {score.kind}", score.ours - score.plain, 1))
            show(Progress("Asking about structured files"))
            _add_files(report, client, seeds[0], budget)
            show(Progress("Asking about corrections"))
            _add_memory(
                report, client.session("memory", budget), memory.conversation(seeds[0], tokens // 2, count_tokens)
            )
    return report


def _add_files(report: Report, client: Client, seed: int, budget: int) -> None:
    count, results = file_questions.COUNT, list(file_questions.answers(client, seed, budget))
    report.rows += (
        {f"right, of {count}": name, "the passage alone": alone, "evoke": ours} for name, alone, ours in results
    )
    alone, ours = sum(alone for _, alone, _ in results), sum(ours for *_, ours in results)
    report.bars.append(Bar("right answers about files / from the passage alone", ours / max(alone, 1), 0.9))
    cited = file_questions.definitions_cited(client.session("code", budget), seed)
    report.bars.append(Bar(f"definitions in real code recalled and cited by line, of {count}", cited, 0.9 * count))


def _add_memory(report: Report, session: Session, talk: memory.Conversation) -> None:
    score, corrections, standing = memory.run(session, talk), len(talk.corrections), len(talk.standing)
    name = f"corrections recalled, of {corrections} ({score.answered} answered rightly)"
    report.bars.append(Bar(name, score.recalled, corrections - 1))
    report.bars.append(Bar(f"standing statements in view, of {standing}", score.standing, standing))
