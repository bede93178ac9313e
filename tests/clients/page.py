"""Uses the host's page in a browser. Run by tests/it/host/page.rs."""

import os
from pathlib import Path

from checks import url
from playwright.sync_api import expect, sync_playwright

SAID = "<img src=x onerror=alert(1)>"
ASKED = "<script>alert(2)</script> & <b>you</b>"
expect.set_options(timeout=60_000)

with sync_playwright() as playwright:
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    page = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=flags).new_page()
    problems, requests = [], []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("console", lambda message: "401" in message.text or problems.append(message.text))
    page.on("request", lambda request: requests.append(request))
    page.goto(url)

    for token, status in [("wrong", "not the host's token"), ("sesame", "Revision")]:
        page.get_by_label("needs its token").fill(token)
        page.get_by_role("button", name="Connect").click()
        expect(page.locator("#status")).to_contain_text(status)
    expect(page.locator("#pipeline option")).to_have_text(["p", "text"])
    expect(page.locator("#parameters")).to_contain_text("<b>How hard</b>")

    def ask(text: str) -> None:
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")

    def scores(answer: int) -> list[float]:
        expect(page.locator(".answer").nth(answer)).to_contain_text("cached")
        titles = (
            page.locator(".answer").nth(answer).locator(".text span").evaluate_all("all => all.map(it => it.title)")
        )
        return [float(title.removeprefix("score: ")) for title in titles]

    ask(ASKED)
    first = scores(0)
    page.get_by_role("slider", name="alpha").fill("3")
    page.get_by_role("button", name="Answer again").click()
    # At the steered layer, the projection on the vector grows by the scale times its squared norm.
    assert len(first) == len(SAID)
    assert all(abs(after - before - 3 * 1.0416) < 0.01 for before, after in zip(first, scores(1), strict=True))
    expect(page.locator(".text")).to_have_text([SAID, SAID])
    expect(page.locator(".question")).to_have_text(ASKED)
    expect(page.locator(".answer label").nth(1)).to_contain_text("alpha = 3")
    left, right = (page.locator(".answer").nth(index).bounding_box() for index in range(2))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    shades = page.locator(".text span").evaluate_all("all => all.map(it => getComputedStyle(it).backgroundColor)")
    assert len(set(shades)) > 5
    assert page.locator("main img, main script, main b, aside b").count() == 0
    page.get_by_label("Shade tokens by").select_option(label="score, layer 2")
    assert scores(0) != first

    page.get_by_text("loud", exact=True).click()
    expect(page.get_by_role("checkbox")).to_be_checked()
    ask("More")
    scores(2)
    sent = [request.post_data_json for request in requests if request.method == "POST"][-1]
    assert [message["content"] for message in sent["messages"]] == [ASKED, SAID, "More"]
    assert sent["parameters"] == {"alpha": 3, "mood": "glad", "times": 1, "loud": True}

    pipeline = Path("served/p.yaml")
    good = pipeline.read_text()
    pipeline.write_text(good + "<i>key</i>: 1")
    expect(page.get_by_role("alert")).to_contain_text("<i>key</i>")
    pipeline.write_text(good.replace("alert(1)", "edited"))
    expect(page.locator("#status")).to_contain_text("reloaded")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_role("button", name="Answer again").click()
    expect(page.locator(".answer").nth(3)).to_contain_text("onerror=edited")
    expect(page.locator(".answer label").nth(3)).to_contain_text("alpha = 3")

    # A model without a chat template continues the text.
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Pipeline").first.select_option("text")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    ask("Say")
    expect(page.locator(".text")).to_have_text(["plain"])
    assert not problems, problems
    assert all(request.url.startswith((url, "data:")) for request in requests)
print("all checks passed")
