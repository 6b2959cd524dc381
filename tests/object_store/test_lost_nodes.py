"""Three namespace hosts without an object store, two of which are lost for a while. It needs sshd."""

import httpx2

import evoke_dist
from tests.chaos.site import KEY, Site
from tests.command import evoke
from tests.rig import until
from tests.serving.test_openai import said


def test_the_last_of_three_nodes_takes_what_is_safe_and_says_so_and_nothing_is_lost(monkeypatch):
    site = Site(monkeypatch, repair_after_seconds=10, max_engines=1, http_address="0.0.0.0:8000", http_replicas=3)
    url = f"http://{site.head.address}:8000"
    http = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, timeout=100)

    def chat(*texts):
        reply = http.post("/v1/chat/completions", json={"messages": said(*texts), "max_tokens": 4})
        return reply.raise_for_status().json()

    try:
        site.start()
        with evoke_dist.connect(site.address) as client:
            until(lambda: len(client.info().stores) == 3 and client.info().whole, 240)
            client.session("named", 256).ask("Is this kept?", max_tokens=4)
            until(lambda: len(client.info().http_urls) == 3)
            answer = chat("Is this kept too?")["choices"][0]["message"]["content"]
            assert http.get("/health").json() == http.get("/ready").json() == {"status": "ok"}

            for worker in site.workers:
                worker.kill()
            until(lambda: "2 of its 3 stores are absent, so no session" in http.get("/ready").text)
            continued = chat("Is this kept too?", answer, "And now?")["evoke"]["session"]
            assert http.get("/ready").json()["status"] == "degraded"
            assert http.get("/health").status_code == 503 and "only chats without" in http.get("/health").text
            assert any("stores are absent" in error for error in client.info().errors)
            own = "own" + client.info().new_name_suffix
            client.session(own, 256).ask("Can a session start?", max_tokens=4)
            monkeypatch.setenv("EVOKE_API_KEY", KEY)
            evoke("ask", "-q", "Can a command?", "--max-tokens", 4, "--address", url, status=0)

            for worker in site.workers:
                site.join(worker)
            site.wait_until_whole(client)
            assert http.get("/health").json() == {"status": "ok"} and not client.info().new_name_suffix
            assert [client.session(name).info().turns for name in ("named", own, continued)] == [1, 1, 1]
    finally:
        site.close()
