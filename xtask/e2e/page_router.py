"""What the page says of the router itself, and who may see it."""

import http.server
import signal
import threading

from playwright.sync_api import Page, expect

from browser import Stage, plot
from harness import Router, SimEngine, free_port, until
from traffic import chat, open_chat

TOKEN = "let-me-in"


# The page has two loops, each of which sets a timeout once it has had all its answers.
COUNT_PAUSES = """{
    const set = setTimeout;
    window.pauses = 0;
    window.setTimeout = (resume, ms) => {
        pauses++;
        return set(() => { pauses--; resume(); }, ms);
    };
}"""


class HeldClock:
    """Moves the page's time on by hand, so that its deadlines hold on a machine of any speed."""

    def __init__(self, page: Page) -> None:
        self._page = page
        page.clock.install(time="2030-01-01T08:00:00")
        page.clock.pause_at("2030-01-01T09:00:00")
        page.add_init_script(COUNT_PAUSES)
        page.reload()
        self.settle()

    def settle(self) -> None:
        until("the page had its answers", lambda: self._page.evaluate("pauses") == 2)

    def poll(self, seconds: int) -> None:
        for _ in range(seconds):
            self._page.clock.run_for(1000)
            self.settle()


def frozen_restarted_and_closing(stage: Stage) -> None:
    """a router that freezes, forgets an open request or shuts down is said to within 3 s"""
    with SimEngine(stage.binary) as engine:
        admin = f"127.0.0.1:{free_port()}"
        with Router(stage.binary, [engine.url], admin=admin) as router:
            router.wait_ready()
            with (
                open_chat(router.url(), "open"),
                stage.visit(router, "#open", "Failed to load") as page,
            ):
                router.wait_until("it ran", lambda: router.workers()[0]["active_requests"])
                clock = HeldClock(page)
                clock.poll(3)
                check_frozen(stage, page, clock, router)
                check_restarted(stage, page, clock, router)
                check_closing(page, clock, router)


def check_frozen(stage: Stage, page: Page, clock: HeldClock, router: Router) -> None:
    status, state = page.locator("#status"), page.locator("#story-state")
    running = plot(page, "Open requests")
    expect(status).to_have_text("live")
    expect(state).to_contain_text("running for")
    router.signal(signal.SIGSTOP)
    page.clock.run_for(3000)
    assert status.inner_text() == "not answering"
    expect(state).to_have_text("unknown: running when last seen")
    expect(running.locator(".readings b").first).to_have_text("\N{EN DASH}")
    page.clock.run_for(3000)
    stage.photograph(page, "frozen")

    router.signal(signal.SIGCONT)
    clock.settle()
    clock.poll(3)
    expect(status).to_have_text("live")
    expect(state).to_contain_text("running for")
    expect(running.locator(".gap")).to_have_count(1)
    expect(running.locator(".line.hue-1")).to_have_count(2)


def check_restarted(stage: Stage, page: Page, clock: HeldClock, router: Router) -> None:
    router.kill()
    clock.poll(1)
    expect(page.locator("#trouble")).to_contain_text("The router is unreachable")
    router.restart()
    router.wait_ready()
    clock.poll(1)
    expect(page.locator("#status")).to_have_text("live")
    expect(page.locator("#story .callout.warn")).to_contain_text("has forgotten this request")
    expect(page.locator("#story .state")).to_have_text("unknown: running when last seen")
    expect(plot(page, "Open requests").locator(".gap")).to_have_count(2)
    stage.photograph(page, "restarted")


def check_closing(page: Page, clock: HeldClock, router: Router) -> None:
    with open_chat(router.url(), "last"):
        router.wait_until("it ran", lambda: router.workers()[0]["active_requests"])
        router.terminate()
        router.wait_until("it was closing", lambda: router.admin("/admin/status")["closing"])
        clock.poll(1)
        expect(page.locator("#status")).to_have_text("shutting down")
    until("it ended", lambda: not router.is_running())
    clock.poll(1)
    expect(page.locator("#status")).to_have_text("shut down")


def token(stage: Stage) -> None:
    """the admin token"""
    with Router(stage.binary, [], "--admin-token", TOKEN) as router:  # noqa: SIM117
        with stage.visit(router, tolerated="401") as page:
            page.fill("#token", "wrong ✗")
            page.press("#token", "Enter")
            expect(page.locator("#refused")).to_be_visible()
            stage.photograph(page, "token")
            page.fill("#token", TOKEN)
            page.press("#token", "Enter")
            expect(page.get_by_text("No workers yet")).to_be_visible()
            expect(page.locator("#status")).to_have_text("not ready")
            page.reload()
            expect(page.get_by_text("No workers yet")).to_be_visible()
            other_tab = page.context.new_page()
            other_tab.goto(page.url)
            expect(other_tab.locator("#login")).to_be_visible()


def metrics_token(stage: Stage) -> None:
    """a metrics token without an admin token"""
    with Router(stage.binary, [], "--metrics-token", TOKEN) as router:  # noqa: SIM117
        with stage.visit(router, tolerated="401") as page:
            expect(page.locator("#login")).to_contain_text("--metrics-token")
            expect(page.locator("#status")).to_have_text("locked")
            page.fill("#token", TOKEN)
            page.press("#token", "Enter")
            expect(page.get_by_text("No workers yet")).to_be_visible()


def trouble_without_errors(stage: Stage) -> None:
    """clients that leave, and a model without a worker, are said though no request has an error"""
    with (
        SimEngine(stage.binary) as one,
        SimEngine(stage.binary, "--model", "second") as other,
        Router(stage.binary, [one.url, other.url]) as router,
        stage.visit(router) as page,
    ):
        status = page.locator("#status")
        expect(page.locator("#worker-counts")).to_have_text("2 healthy")
        expect(status).to_have_text("live")
        with open_chat(router.url(), "leaves"):
            expect(page.locator("#kinds")).to_contain_text("running 1")
        expect(status).to_have_text("clients are leaving")
        assert chat(router.url(), "Hi").status == 200
        expect(status).to_have_text("live")
        other.kill()
        router.wait_until("it was down", lambda: "down" in str(router.workers()))
        expect(status).to_have_text("a model has no worker")
        expect(page.locator("#trouble")).to_have_text("No healthy worker serves second.")


class BlankSite(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def foreign_page(stage: Stage) -> None:
    """a foreign page's POST is refused"""
    with (
        SimEngine(stage.binary) as engine,
        Router(stage.binary, [f"{engine.url},name=a"]) as router,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankSite) as site,
        stage.browser.new_page() as page,
    ):
        router.wait_ready()
        drain = router.url("admin") + "/admin/workers/a/drain"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        page.set_content(f'<form method="post" action="{drain}"><button>Go</button></form>')
        with page.expect_response(drain) as answer:
            page.click("button")
        site.shutdown()
        assert answer.value.status == 403
        assert router.workers()[0]["state"] == "healthy"


CHECKS = (frozen_restarted_and_closing, token, metrics_token, trouble_without_errors, foreign_page)
