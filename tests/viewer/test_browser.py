"""Each kind of page in headless Chromium, reached as a person would reach it."""

import csv
import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import replaydb

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def viewer(viewing, examples):
    with viewing(examples / "*.duckdb", paced=False) as viewer:
        yield viewer


@pytest.fixture(scope="module")
def ask(examples):
    with replaydb.connect(examples / "*.duckdb") as con:
        yield lambda run, query, *params: con.run(run).execute(query, params).fetchall()


def settled(page):
    page.wait_for_selector("#end")
    expect(page.get_by_text("Still working…")).to_be_hidden()
    assert page.get_by_role("alert").all_inner_texts() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def go(page, action):
    with page.expect_navigation():
        action()
    settled(page)


def visit(page, viewer, path, **given):
    go(page, lambda: page.goto(viewer.url(path, **given)))


def choose(page, name):
    go(page, page.get_by_role("link", name=name, exact=True).first.click)


def press(page, *keys):
    for key in keys[:-1]:
        page.keyboard.press(key)
    go(page, lambda: page.keyboard.press(keys[-1]))


def given(page, key):
    return parse_qs(urlsplit(page.url).query)[key][0]


def panel(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def tile(page, label):
    return page.locator(".tiles div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def column(within, name):
    place = within.locator("th").all_inner_texts().index(name)
    return within.locator(f"tbody td:nth-child({place + 1})").all_inner_texts()


def test_runs_are_compared_and_each_has_its_page(page, viewer):
    go(page, lambda: page.goto(viewer.address))
    assert set(column(page.locator("#totals"), "run")) == {"arm", "short", "lake", "tour"}
    expect(panel(page, "Best so far of each run").first.locator("polyline.run")).to_have_count(2)
    go(page, page.locator(".headline").get_by_role("link", name="arm", exact=True).click)
    expect(tile(page, "Evaluated")).to_have_text("740")
    go(page, page.go_back)
    choose(page, "tour")
    assert "100% of 60 rows" in page.locator("#totals").inner_text()
    assert column(panel(page, "Checkpoints"), "name") == ["run-1"]
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_point_leads_to_its_result_its_lineage_and_its_change(page, viewer, ask, examples):
    visit(page, viewer, "/collection", run="arm", name="arm")
    point = panel(page, "Best so far").locator("svg a").last
    tip = point.text_content()
    go(page, point.click)
    ((score, action),) = ask("arm", "SELECT score, params FROM history.arm WHERE _id = ?", int(given(page, "id")))
    assert tip == f"score {score:.7g}" == f"score {tile(page, 'Score').inner_text().strip()}"
    with replaydb.open(examples / "arm.duckdb", readonly=True, in_process=True) as db:
        lineage = db["arm"].lineage(action)
    assert column(panel(page, "Lineage"), "_id") == list(map(str, lineage.ids))
    changed = [(old, new) for old, new in zip(lineage["action"][1], action, strict=True) if old != new]
    assert page.locator(".changes dd").all_inner_texts() == [f"{old} → {new}" for old, new in changed]
    choose(page, f"result {lineage.ids[1]}")
    assert str(lineage.ids[0]) in column(panel(page, "Children"), "_id")


def test_a_program_shows_the_line_that_changed_and_a_failure_its_error(page, viewer):
    visit(page, viewer, "/results", run="tour", name="programs")
    press(page, "j", "Enter")
    assert page.locator(".lines del").count() == page.locator(".lines ins").count() == 1
    assert page.locator(".lines ins").inner_text() in panel(page, "Action").inner_text()
    choose(page, "Attempts")
    page.keyboard.press("/")
    page.keyboard.type("status = 'failed'")
    press(page, "Enter")
    assert {text.partition(":")[0] for text in column(page, "error")} == {"ZeroDivisionError"}
    press(page, "j", "Enter")
    expect(page.locator(".error")).to_contain_text("in error_of")


def test_the_keys_lead_from_a_studys_plot_to_a_trial(page, viewer, ask):
    visit(page, viewer, "/collection", run="tour", name="descent")
    panel(page, "Best so far").locator("svg a").first.focus()
    press(page, "ArrowRight", "ArrowRight", "Enter")
    ((rate,),) = ask("tour", "SELECT rate FROM descent WHERE number = 2")
    expect(panel(page, "Parameters")).to_contain_text(str(rate))
    expect(page.locator(".changes")).to_contain_text(f"→ {rate}")
    expect(panel(page, "Intermediate values").locator("polyline")).to_be_visible()
    choose(page, "Trials")
    assert column(page, "number") == list("9876543210")


def pixels(page):
    script = """image => {
        const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return [...canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data];
    }"""
    return np.array(page.locator(".player img:visible").evaluate(script)).reshape(64, 56, 4)[..., :3]


def test_an_episodes_frames_are_stepped_through(page, viewer, examples):
    visit(page, viewer, "/collection", run="tour", name="catch")
    go(page, panel(page, "Episode returns").locator("svg a").last.click)
    with replaydb.open(examples / "tour.duckdb", readonly=True, in_process=True) as db:
        steps = db["catch"].get(db["catch"].ids(where=f"episode = {given(page, 'id')}"))
    assert column(page.locator(".player"), "action") == [*map(str, steps["action"]), ""]
    for step in range(3):
        assert (pixels(page) == steps["obs"][step]).all()
        page.keyboard.press("ArrowRight")
    go(page, page.reload)
    assert page.locator("tr.current td").all_inner_texts()[:2] == ["3", f"{steps['reward'][3]:.7g}"]
    page.get_by_role("button", name="Play").click()
    expect(page.locator("output")).to_have_text("The end")
    assert (pixels(page) == steps["next_obs"][-1]).all()


def test_a_table_is_sorted_filtered_paged_and_gone_back_to(page, viewer, ask):
    visit(page, viewer, "/episodes", run="lake", name="lake")
    choose(page, "length")
    assert column(page, "length")[0] == str(ask("lake", "SELECT max(length) FROM meta.episodes")[0][0])
    choose(page, "Rows")
    choose(page, "obs")
    page.get_by_label("Where").fill("action != 1")
    press(page, "Enter")
    expected = [str(n) for (n,) in ask("lake", "SELECT _id FROM lake WHERE action != 1 ORDER BY obs DESC, _id DESC")]
    expect(page.get_by_text(f"{len(expected):,} found.")).to_be_visible()
    press(page, "ArrowRight")
    assert column(page, "_id") == expected[50:100]
    press(page, "j", "j", "Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Row {expected[51]}")
    choose(page, "Its episode")
    page.go_back()
    page.go_back()
    settled(page)
    assert column(page, "_id") == expected[50:100]


def test_an_archive_is_read_by_step_then_prompt_then_answer(page, viewer, ask):
    visit(page, viewer, "/collection", run="tour", name="archive")
    choose(page, "Steps")
    choose(page, "4")
    assert len(column(page, "prompt")) == 6 and column(page, "prompt")[0].startswith("A stall has")
    press(page, "j", "Enter")
    query = "SELECT reward, completion ->> '$[0].content' FROM archive WHERE _group = ? ORDER BY reward DESC, _id"
    rewards, answers = zip(*ask("tour", query, int(given(page, "id"))), strict=True)
    assert page.locator("article strong").all_inner_texts() == [f"{reward:g}" for reward in rewards]
    assert page.locator("article .assistant .text").all_inner_texts() == list(answers)
    assert page.locator("figure .chat b").all_inner_texts() == ["system", "user"]
    assert len({card.bounding_box()["y"] for card in page.locator("article").all()}) == 1
    choose(page, "Steps")
    page.get_by_label("Text").fill(text := answers[0].splitlines()[-1].upper())
    press(page, "Enter")
    press(page, "j", "Enter")
    assert page.locator("mark").first.inner_text().upper() == text
    visit(page, viewer, "/groups", run="tour", name="rollouts")
    assert column(page, "answers") == ["4"] * 6


def test_sql_has_columns_at_hand_a_clear_error_and_a_csv(page, viewer, ask):
    visit(page, viewer, "/sql", run="tour")
    expect(page.get_by_label("Query")).to_be_focused()
    page.keyboard.type("SELECT rewrd FROM ")
    page.get_by_role("button", name="archive", exact=True).click()
    with page.expect_navigation():
        page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text(re.compile('"rewrd" not found.*"reward"', re.DOTALL))
    page.get_by_label("Query").fill("SELECT _id, '=1+1' AS text FROM archive ORDER BY _id;")
    press(page, "Control+Enter")
    expect(page.get_by_text("The first 200 rows")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as CSV").click()
    rows = list(csv.reader(download.value.path().read_text().splitlines()))
    assert rows == [["_id", "text"], *([str(n), "'=1+1"] for (n,) in ask("tour", "SELECT _id FROM archive ORDER BY 1"))]


def test_a_live_run_is_followed_without_losing_the_readers_place(page, viewing, tmp_path):
    replaydb.open(path := tmp_path / "run.duckdb").close()
    with viewing(path, paced=False) as viewer:
        go(page, lambda: page.goto(viewer.address))
        expect(page.get_by_text("This store is empty")).to_be_visible()
        with replaydb.open(path) as db:
            (steps := db.buffer("steps")).extend({"x": np.arange(100)})
            expect(page.locator("#totals tbody td").nth(2)).to_have_text("100")
            expect(page.locator("#totals")).to_contain_text("new a second")
            visit(page, viewer, "/rows", name="steps")
            page.get_by_label("Where").fill("x >")
            steps.add({"x": 1000})
            expect(page.locator("tbody td").nth(1)).to_have_text("1000")
            expect(page.get_by_label("Where")).to_be_focused()
            expect(page.get_by_label("Where")).to_have_value("x >")

            page.keyboard.press("Escape")
            page.keyboard.press("j")
            steps.add({"x": 2000})
            for _ in range(2):
                page.wait_for_event("requestfinished")
            expect(page.locator("tr:focus-within td").nth(1)).to_have_text("1000")
            press(page, "ArrowRight")
            assert column(page, "x")[0] == "50"  # the row after the last one shown

            with db.episodes("long").writer() as writer:
                writer.reset(0)
                for step in range(205):
                    writer.step(step, 0.0, step + 1)
                db.flush()
                visit(page, viewer, "/episodes", name="long", now=1)
                visit(page, viewer, "/episode", name="long", id=column(page, "episode")[0], step=199, now=1)
                press(page, "ArrowRight")  # into the next stretch
                expect(page.locator("[data-step]:visible dd")).to_have_text("200")
