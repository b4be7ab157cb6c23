"""A cashier corrects answers on a phone, in a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pipeline import api
from tests import tiny
from tests.serving.test_page import give
from tests.workflows.test_report import BROKEN_WORDS

PHO, PORK, FISH, CORN = tiny.PORTIONS
HEIGHT = 700
HOLD_TWO_REPLIES = """() => {
  const real = fetch;
  window.held = [];
  window.fetch = async (path, options) => {
    const reply = await real(path, options);
    return options.method === "POST" && held.length < 2 ? new Promise(done => held.push(() => done(reply))) : reply;
  };
}"""


@pytest.fixture
def counter(serving, page):
    """Opens the page of a service that takes corrections. `answers` are given to the page's questions in turn."""

    @contextmanager
    def open_(answers=(), **options):
        page.set_viewport_size({"width": 390, "height": HEIGHT})
        page.asked, replies, faults = [], iter(answers), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "dialog", lambda box: (page.asked.append(box.message), box.accept() if next(replies) else box.dismiss())
        )
        with serving("--corrections", "fixed", **options) as client:
            page.goto(str(client.base_url))
            page.locator("#menu button").first.wait_for()
            page.client = client
            yield lambda: [each["dishes"] for each in client.get("/corrections").json()]
        assert not faults

    return open_


@pytest.fixture(scope="module")
def tray_export(trays, tmp_path_factory):
    return api.export(trays.run, tmp_path_factory.mktemp("trays") / "out", cache=trays.cache).folder


@pytest.fixture(scope="module")
def long_menu(canteen, tmp_path_factory):
    """30 dishes, after one was removed."""
    recognizer = api.Recognizer.load(
        run := shutil.copytree(canteen.train("best"), tmp_path_factory.mktemp("long") / "run")
    )
    for number in range(27):
        recognizer.add(f"brown fox {number}")
    recognizer.remove(FISH)
    recognizer.save()
    return api.export(run, run.parent / "out", cache=canteen.cache).folder


def tap(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def answered(page, photo):
    give(page, photo)
    page.locator("#correct").wait_for()


def says(page, words):
    expect(page.locator("#notice")).to_contain_text(words)


def places(page, selector="#menu button"):
    return [button.bounding_box() for button in page.locator(selector).all()]


def bill(page):
    return [
        (line.locator("span").inner_text()[3:], line.locator("output").inner_text())
        for line in page.locator("#bill li").all()
    ]


def test_a_second_tap_meets_the_same_button_and_a_wrong_one_can_be_undone(counter, page, soup):
    with counter() as stored:
        answered(page, soup)
        before, button = places(page), page.get_by_role("button", name=PORK).bounding_box()
        for _ in range(2):
            page.mouse.click(button["x"] + 9, button["y"] + 9)
            says(page, f"Saved as {PORK}")
        page.locator("#recent li").wait_for()
        assert places(page) == before and stored() == [[PORK]]
        assert min(place["height"] for place in places(page, "button:visible")) >= 44
        tap(page, PHO)
        says(page, f"Saved as {PHO}")
        tap(page, "Undo")
        says(page, "Taken back")
        assert stored() == [] and not list(Path("fixed").glob("*/*.png"))


def test_each_recent_correction_can_be_withdrawn_after_a_reload(counter, page, soup):
    with counter() as stored:
        for photo, dish in ((soup, PORK), (soup.with_name("1.png"), PHO), (soup.with_name("2.png"), "Not ours")):
            answered(page, photo)
            tap(page, dish)
            says(page, "Saved")
        page.reload()
        expect(page.locator("#recent span")).to_have_text(["no dish of ours", PHO, PORK])
        page.locator("#recent button").nth(1).dblclick()
        says(page, f"Taken back: {PHO}")
        assert stored() == [["off-menu"], [PORK]]


def test_the_menu_is_searched_and_a_new_dish_must_be_confirmed(counter, page, soup):
    with counter(answers=[False, True]) as stored:
        answered(page, soup)
        for typed, found in (
            ("PHO B", [PHO, "New dish: PHO B"]),
            ("pho bo", [PHO]),
            ("suop", ["soup", "New dish: suop"]),
        ):
            page.get_by_label("Find a dish").fill(typed)
            expect(page.locator("#menu button")).to_have_text(found)
        page.keyboard.press("Enter")
        assert "The menu has soup" in page.asked[0] and stored() == []
        page.get_by_label("Find a dish").fill("a/b")
        tap(page, "New dish: a/b")
        says(page, "learns a new dish")
        assert stored() == [["a/b"]]


def test_each_photo_shows_its_own_answer_and_no_old_saved(counter, page, soup):
    with counter() as stored:
        answered(page, soup)
        page.evaluate(HOLD_TWO_REPLIES)
        tap(page, PHO)
        give(page, soup)
        page.wait_for_function("() => held.length === 2")
        answered(page, tiny.draw(Path("wide.png"), *tiny.MENU[PORK], size=(90, 40)))
        page.evaluate("() => held.forEach(release => release())")
        page.locator("#recent li").wait_for()
        assert (
            page.locator("#verdict").inner_text().endswith((PORK, "menu")) and not page.locator("#notice").inner_text()
        )
        assert page.locator("#preview").get_attribute("width") == "90" and stored() == [[PHO]]
        assert next(Path("fixed").glob("*/*.png")).read_bytes() == soup.read_bytes()


def test_a_failed_save_is_in_view_and_a_removed_dish_is_not_promised(counter, page, soup, long_menu):
    with counter(answers=[True], export=long_menu) as stored:
        answered(page, soup)
        page.route("**/corrections", lambda route: route.abort(), times=1)
        tap(page, "brown fox 26")
        says(page, "Not saved")
        assert page.evaluate("document.querySelector('main').scrollTop") > 0
        for shown in ("#notice", "#retry"):
            expect(page.locator(shown)).to_be_in_viewport(ratio=1)
        tap(page, "Try again")
        says(page, "Saved as brown fox 26. It counts")
        page.get_by_label("Find a dish").fill(FISH.lower())
        page.keyboard.press("Enter")
        says(page, f"{FISH} was taken off the menu, and stays off")
        assert "learn" not in page.locator("#notice").inner_text() and len(stored()) == 1


def test_the_key_is_one_field_that_is_asked_for_once(serving, page):
    with serving(PIPELINE_API_KEY="open sesame") as client:
        page.goto(str(client.base_url))
        page.get_by_label("API key").wait_for()
        assert page.locator("input:visible").count() == page.locator("body").inner_text().count("key") == 1
        for key, shown in (("wrong", "not the right one"), ("open sesame", PORK)):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            page.get_by_text(shown).wait_for()
        page.reload()
        page.get_by_text(PORK).wait_for()
        assert page.get_by_label("API key").is_hidden()


def test_a_tray_is_a_bill_with_counts_that_can_be_mended(counter, page, tray_export):
    with counter(export=tray_export) as stored:
        answered(page, tiny.draw_tray(Path("a.png"), [PHO, None, None, PORK], 999))
        assert page.locator("#verdict").inner_text() == "2 portions" and sorted(bill(page)) == [(PHO, "1"), (PORK, "1")]
        mark = str(1 + [name for name, _ in bill(page)].index(PORK))
        box, whole = page.locator(".box", has_text=mark).bounding_box(), page.locator("#preview").bounding_box()
        assert [box[key] - whole[key] for key in "xy"] == pytest.approx([32, 24], abs=6)
        before = places(page, "#menu button, #correct button:visible")
        for button in (f"One more {PHO}", f"One less {PORK}", f"One less {PORK}", FISH):
            tap(page, button)
        assert dict(bill(page)) == {PHO: "2", PORK: "0", FISH: "1"}
        assert places(page, "#menu button, #correct button:visible") == before
        tap(page, "Save")
        says(page, f"Saved as 2 × {PHO}, {FISH}")
        assert stored() == [[PHO, PHO, FISH]]

        answered(page, tiny.draw_tray(Path("b.png"), [PHO, None, None, CORN], 999))
        assert page.locator("#verdict").inner_text() == "Check this tray"
        assert "Unknown food" in page.locator("#bill").inner_text() and page.locator(".box.unknown").inner_text() == "?"


def test_a_typed_dish_stays_for_its_tray_alone_and_an_empty_bill_is_asked_about(counter, page, tray_export):
    with counter(answers=[True, False, True], export=tray_export) as stored:
        answered(page, tiny.draw_tray(Path("a.png"), [PHO], 999))
        page.get_by_label("Find a dish").fill("melon")
        for _ in range(2):
            tap(page, "Save")
            says(page, f"Saved as {PHO}, melon")
        answered(page, tiny.draw_tray(Path("b.png"), [], 999))
        assert bill(page) == [] and page.get_by_label("Find a dish").input_value() == ""
        tap(page, "Save")
        assert "empty" in page.asked[1] and stored() == [[PHO, "melon"]]
        tap(page, "Save")
        says(page, "Saved as no dish")
        assert stored() == [["off-menu"], [PHO, "melon"]]


def lose_reply(route):
    route.fetch()
    route.abort()


def on_next_save(page, handle):
    waiting = [handle]

    def once(route):
        waiting.pop()(route) if waiting and route.request.method == "POST" else route.fallback()

    page.route("**/corrections", once)


@pytest.mark.parametrize("mishap", ["retry", "lost reply", "failed removal"])
def test_undo_leaves_nothing_of_this_photo(counter, page, soup, mishap):
    with counter() as stored:
        answered(page, soup)
        if mishap == "failed removal":
            page.route("**/corrections/*", lambda route: route.abort(), times=1)
        else:
            on_next_save(page, lose_reply)
        tap(page, PORK)
        says(page, "Saved as" if mishap == "failed removal" else "Not saved")
        tap(page, "Try again" if mishap == "retry" else PHO)
        says(page, f"Saved as {PORK if mishap == 'retry' else PHO}")
        page.route("**/corrections/*", lambda route: route.abort(), times=1)
        tap(page, "Undo")
        says(page, "stays")
        tap(page, "Try again")
        says(page, "Taken back")
        assert stored() == []


def test_the_heading_follows_and_a_dish_that_another_tablet_withdrew_is_stored_again(counter, page, soup):
    with counter() as stored:
        answered(page, soup)
        first = page.locator("#verdict").inner_text()
        tap(page, PORK)
        says(page, "Saved as")
        assert page.locator("#verdict").inner_text() == PORK
        page.client.delete("/corrections/1")
        with page.expect_response(lambda reply: reply.request.method == "POST"):
            tap(page, PORK)
        says(page, "Saved as")
        assert stored() == [[PORK]]
        tap(page, "Undo")
        expect(page.locator("#verdict")).to_have_text(first)


def test_a_slow_save_shows_and_offers_no_undo(counter, page, soup):
    with counter():
        answered(page, soup)
        tap(page, PORK)
        says(page, "Saved as")
        page.evaluate(HOLD_TWO_REPLIES)
        tap(page, PHO)
        says(page, "Saving")
        assert page.locator("#undo").is_hidden()


def test_enter_takes_the_one_match_in_any_order_of_words_and_a_new_dish_is_offered_next(counter, page, soup):
    with counter(answers=[True]) as stored:
        for number, typed in enumerate(["chip", "bo pho", "egg with tomato", "tomato egg"]):
            answered(page, soup.with_name(f"{number}.png"))
            page.get_by_label("Find a dish").fill(typed)
            page.keyboard.press("Enter")
            expect(page.locator("#recent img")).to_have_count(number + 1)
        assert stored()[::-1] == [[FISH], [PHO], ["egg with tomato"], ["egg with tomato"]] and len(page.asked) == 1
        page.set_viewport_size({"width": 320, "height": HEIGHT})
        assert page.evaluate(BROKEN_WORDS) == [] and page.evaluate("[...document.images].every(i => i.naturalWidth)")


def test_a_file_that_is_no_photo_gets_a_whole_plain_sentence(counter, page):
    with counter():
        page.set_viewport_size({"width": 360, "height": HEIGHT})
        give(page, __file__)
        expect(page.locator("#notice")).to_have_text("That file is not a photo. Take or choose another.")
        expect(page.locator("#notice")).to_be_in_viewport(ratio=1)


def test_a_growing_bill_stays_in_view_and_a_dish_at_nought_stays_off(counter, page, tray_export):
    with counter(answers=[True], export=tray_export) as stored:
        answered(page, tiny.draw_tray(Path("a.png"), [PHO], 999))
        before = page.locator("#correct").bounding_box()
        for dish in (PORK, FISH):
            tap(page, dish)
        for typed in ("melon", PORK):
            page.get_by_label("Find a dish").fill(typed)
            page.keyboard.press("Enter") if typed == "melon" else tap(page, f"One less {PORK}")
        for line in page.locator("#bill li").all():
            expect(line).to_be_in_viewport(ratio=1)
        assert page.locator("#correct").bounding_box() == pytest.approx(before, abs=1)
        assert page.locator("#verdict").inner_text() == "3 portions"
        tap(page, "Save")
        says(page, "Saved as")
        assert stored() == [[PHO, FISH, "melon"]]
