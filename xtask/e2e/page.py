"""Drives the admin page in Chromium, and saves screenshots: page.py BINARY OUT_DIR."""

import contextlib
import http.server
import random
import re
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from harness import Router, SimEngine
from traffic import chat

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 120_000
HOSTILE_ID = "<img src=x onerror=alert(1)>\"'/?#%&+ x"
HOSTILE_NAME = "<script>alert(2)</script>"
TOKEN = "let-me-in"
CHATS, TURNS = 12, 14


@contextlib.contextmanager
def visit(browser: Browser, router: Router, tolerated: str = "", at: str = "") -> Iterator[Page]:
    """The page, which must ask nothing of others and report no error but the `tolerated` one."""
    origin = router.url("admin") + "/"
    faults: list[str] = []

    def hear(message: ConsoleMessage) -> None:
        if message.type == "error" and not (tolerated and tolerated in message.text):
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("console", hear)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(f"a script ran: {dialog.message}"))
        page.on("request", lambda it: None if it.url.startswith(origin) else faults.append(it.url))
        reply = page.goto(origin + at)
        assert reply and "default-src 'none'" in reply.headers["content-security-policy"]
        try:
            yield page
        finally:
            assert not faults, faults


def converse(url: str, number: int) -> None:
    """A chat whose prompt grows with each turn."""
    chance = random.Random(number)
    text = "You are a helpful assistant. " * 40
    for turn in range(1, TURNS + 1):
        time.sleep(chance.uniform(0.2, 2.4))
        text += " ".join(str(chance.randrange(10**4)) for _ in range(chance.randrange(40, 160)))
        headers = {"x-request-id": f"chat-{number}-turn-{turn}"}
        assert chat(url, text, headers, max_tokens=chance.randrange(30, 150)).status == 200


def check_live(browser: Browser, router: Router, out: Path) -> None:
    with visit(browser, router) as page, ThreadPoolExecutor(CHATS) as pool:
        expect(page.locator("#decision-note")).to_have_text("No request has been routed yet.")
        expect(page.locator("#worker-rows .healthy")).to_have_count(4)
        page.screenshot(path=out / "idle.png")
        chats = [pool.submit(converse, router.url(), number) for number in range(CHATS)]
        while not any(one.done() for one in chats):
            page.wait_for_timeout(200)
        for plot, lines in zip(page.locator(".plot").all(), (3, 2, 3), strict=True):
            for hue in range(lines):
                expect(plot.locator(f".line.hue-{hue}[d*=L]").first).to_be_attached()
        page.evaluate("location.hash = 'chat-3-turn-8'")
        expect(page.locator("#story .completed")).to_be_visible()
        page.screenshot(path=out / "light.png", full_page=True)
        page.emulate_media(color_scheme="dark")
        page.screenshot(path=out / "dark.png", full_page=True)
        for one in chats:
            one.result()
        expect(page.locator("#totals")).to_contain_text(f"{CHATS * TURNS} requests")
        for reading in page.locator(".readings b").all():
            expect(reading).to_have_text(re.compile(r"^\d"))

        page.fill("#search", "chat-7-turn-1")
        expect(page.locator("#decision-rows tr")).to_have_count(1 + TURNS - 9)
        page.get_by_role("link", name="chat-7-turn-12").click()
        expect(page.locator("#story h2")).to_have_text("Request chat-7-turn-12")
        check_bars(page, router, "chat-7-turn-12")
        page.fill("#search", "no such id")
        expect(page.locator("#decision-note")).to_contain_text("No recent request id")

        page.fill("#search", "turn-14")
        expect(page.locator("#decision-rows tr")).to_have_count(CHATS)
        page.set_viewport_size({"width": 380, "height": 800})
        page.screenshot(path=out / "narrow.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def check_bars(page: Page, router: Router, request_id: str) -> None:
    """Each bar has one part for each cost term, as wide as that term is large."""
    (decision,) = router.admin(f"/admin/decisions/{request_id}")["decisions"]
    costs = {
        candidate["worker"]: [abs(it) for term, it in candidate.items() if term.startswith("cost_")]
        for candidate in decision["candidates"]
    }
    longest = max(map(sum, costs.values()))
    expect(page.locator(".candidate.winner .clip")).to_have_text(decision["winner"]["worker"])
    for worker, terms in costs.items():
        bar = page.locator(".candidate", has_text=worker).locator(".bar")
        shares = bar.evaluate("bar => [...bar.children].map(i => i.offsetWidth / bar.offsetWidth)")
        for share, term in zip(shares, terms, strict=True):
            assert abs(share - term / longest) < 0.01, (worker, shares, terms)


def check_hostile_text(browser: Browser, binary: str, engine: str, out: Path) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{deaf.getsockname()[1]},name=zz-dead"
        with Router(binary, [f"{engine},name={HOSTILE_NAME}", dead]) as router:
            headers = {"x-request-id": HOSTILE_ID}
            router.wait_until("it served", lambda: chat(router.url(), "Hi", headers).status == 200)
            with visit(browser, router, "Failed to load", "#" + quote(HOSTILE_ID, safe="")) as page:
                expect(page.locator("#story h2 .id")).to_have_text(HOSTILE_ID)
                expect(page.locator("#decision-rows .id").first).to_have_text(HOSTILE_ID)
                expect(page.locator(".candidate.winner .clip")).to_have_text(HOSTILE_NAME)
                expect(page.locator(".worker .name")).to_have_text(["zz-dead", HOSTILE_NAME])
                (problem,) = next(it for it in router.workers() if it["problems"])["problems"]
                expect(page.locator(".problem code")).to_have_text(problem["code"])
                expect(page.locator("main img, main script")).to_have_count(0)

                router.kill()
                expect(page.locator("#trouble")).to_contain_text("unreachable")
                page.screenshot(path=out / "trouble.png")


def check_token(browser: Browser, binary: str, engine: str, out: Path) -> None:
    with Router(binary, [engine], "--admin-token", TOKEN) as router:  # noqa: SIM117
        with visit(browser, router, "401") as page:
            page.fill("#token", "wrong ✗")
            page.press("#token", "Enter")
            expect(page.locator("#refused")).to_be_visible()
            page.screenshot(path=out / "token.png")
            page.fill("#token", TOKEN)
            page.press("#token", "Enter")
            expect(page.locator(".worker")).to_have_count(1)
            page.reload()
            expect(page.locator(".worker")).to_have_count(1)
            other_tab = page.context.new_page()
            other_tab.goto(page.url)
            expect(other_tab.locator("#login")).to_be_visible()


def check_large_fleet(browser: Browser, binary: str, engine: str, out: Path) -> None:
    workers = [f"{engine},name=w{number},engine=generic" for number in range(1000)]
    with Router(binary, workers) as router:
        router.wait_ready()
        assert chat(router.url(), "Hi", {"x-request-id": "wide"}).status == 200
        with visit(browser, router, at="#wide") as page:
            expect(page.locator(".worker")).to_have_count(100)
            expect(page.locator(".bar")).to_have_count(12)
            page.screenshot(path=out / "large.png", full_page=True)
            page.get_by_role("button", name=re.compile("candidates")).click()
            expect(page.locator(".bar").nth(500)).to_be_attached()
            page.locator("#worker-note button").click()
            expect(page.locator(".worker")).to_have_count(1000)
            page.fill("#worker-filter", "w987")
            expect(page.locator(".worker .name")).to_have_text(["w987"])


class BlankSite(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def check_foreign_page(browser: Browser, router: Router) -> None:
    drain = router.url("admin") + "/admin/workers/engine-1/drain"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankSite) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{site.server_port}/")
            page.set_content(f'<form method="post" action="{drain}"><button>Go</button></form>')
            with page.expect_response(drain) as answer:
                page.click("button")
            assert answer.value.status == 403
        site.shutdown()
    assert {worker["state"] for worker in router.workers()} == {"healthy"}


def main(binary: str, out: Path) -> None:
    chromium = shutil.which("chromium") or sys.exit("CANNOT RUN: chromium is not on PATH")
    out.mkdir(parents=True, exist_ok=True)
    expect.set_options(timeout=PATIENCE_MS)
    with contextlib.ExitStack() as stack:
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        engines = [stack.enter_context(SimEngine(binary)).url for _ in range(4)]
        named = [f"{url},name=engine-{number}" for number, url in enumerate(engines, 1)]
        with Router(binary, named) as router:
            router.wait_ready()
            check_live(browser, router, out)
            print("ok    plots, search, bars and a narrow window", flush=True)
            check_foreign_page(browser, router)
            print("ok    a foreign page's POST is refused", flush=True)
        for check, what in [
            (check_hostile_text, "hostile names, problems and an unreachable router"),
            (check_token, "the admin token"),
            (check_large_fleet, "1,000 workers"),
        ]:
            check(browser, binary, engines[0], out)
            print(f"ok    {what}", flush=True)
    print(f"The screenshots are in {out}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
