"""The report, in a real browser."""

import os
import re
import shutil
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from pipeline import api
from pipeline.serving.log import Entry
from tests import tiny

NASTY = "<img src=x onerror=alert(1)>$x$"


def test_the_report_is_whole_offline_and_shows_labels_as_text(fresh, project, cli, page):
    shutil.copytree(project.cache, fresh.cache)
    (fresh.folder / "images/red/disc").rename(fresh.folder / "images/red" / NASTY)
    fresh.table.write_text(fresh.table.read_text().replace("red/disc", f"red/{NASTY}").replace(",red,", f",{NASTY},"))
    fresh.precompute()
    runs = [fresh.train(stage) for stage in ("zero-shot", "debias")]
    report = Path(cli("report", "--json")["report"]).absolute()

    events = []
    page.context.set_offline(True)
    for kind in ("request", "dialog", "pageerror", "console"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(report.as_uri())
    assert set(events) <= {report.as_uri()}
    assert page.locator("#runs tbody th").all_inner_texts() == ["zero-shot", "prompts", "fusion", "debias"]
    shown = page.locator("#runs tbody tr:last-child .strong").all_inner_texts()
    assert shown == [f"{fresh.evaluate(runs[1], world=world)['auc']:.1f}" for world in ("closed", "real")]
    assert (page.locator("svg").count(), page.locator("#grid td.unseen").count()) == (5, 3)
    assert NASTY in page.locator("#grid").inner_text()
    assert page.locator("#confusions article").count() > 0 and "never had" in page.locator(".tile").nth(1).inner_text()
    views = page.locator("#worst .views").first.locator("figcaption")
    assert views.all_inner_texts() == ["foreground", "depth", "attention"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth >= 32)")
    sureness = [
        int(card.locator(".guess").first.inner_text().split()[-1][:-1]) for card in page.locator("#worst article").all()
    ]
    assert sureness == sorted(sureness, reverse=True) and len(sureness) > 2
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_report_without_the_photos_says_so(plain, cli):
    plain.precompute()
    plain.train("best")
    shutil.rmtree(plain.folder / "images")
    cli("report")
    assert "The photo cannot be shown: no such file" in Path("report.html").read_text()


def test_a_plain_menu_gets_each_dish_its_confusions_and_its_worst_mistakes(plain, cli, page):
    tiny.save_menu(Path("photos"))
    shutil.move("photos/Pho Bò/0.png", "photos/红烧肉/misfiled.png")
    plain.precompute(dataset="photos")
    top1 = plain.evaluate(plain.train("best"))["top1"]
    page.goto(Path(cli("report", "--json")["report"]).absolute().as_uri())
    assert page.locator(".tile b").first.inner_text() == f"{top1:.1f}"
    assert set(page.locator("#dishes tbody td:first-child").all_inner_texts()) == set(tiny.MENU)
    assert page.locator(".tile").count() == 1 and "unseen" not in page.locator("body").inner_text()
    assert page.locator("#confusions h3").all_inner_texts() == ["红烧肉 was taken for Pho Bò in 1 of its 9 photos"]
    assert page.locator("#confusions img").count() == 3
    for part in ("#worst", "#doubtful"):
        assert "misfiled.png" in page.locator(part).inner_text() and page.locator(f"{part} img").count() == 1

    tiny.draw(Path("photos/红烧肉/misfiled.png"), seed=77)
    cli("report")
    page.reload()
    assert "has been replaced" in page.locator("#worst").inner_text() and not page.locator("#worst img").count()


def test_it_follows_each_change_of_the_menu_and_never_ranks_runs_from_other_photos(plain, cli, page):
    long = "Donaudampfschifffahrtsgesellschaftskapitänsmittagsmenü" * 3
    shutil.copy(tiny.save_menu(Path("photos")) / "soup/0.png", "photos/soup/again.png")
    plain.precompute(dataset="photos")
    plain.train("best")
    plain.precompute(dataset=tiny.save_menu(Path("photos"), 2, start=8))
    run = plain.train("best")
    for change in (("rename", "soup", long), ("remove", "Pho Bò"), ("add", "stew", tiny.draw(Path("a.png"), "green"))):
        cli("menu", *change)
    page.goto(Path(cli("report", "--json")["report"]).absolute().as_uri())
    assert set(page.locator("#dishes tbody td:first-child").all_inner_texts()) == {long, "红烧肉", "Fish & <Chips>"}
    assert "judged on: stew" in page.locator("#dishes").inner_text() and run.name in page.locator("header").inner_text()
    earlier, last = page.locator("#runs tbody tr").all_inner_texts()
    assert (
        "other photos" in earlier
        and "other photos" not in last
        and "95% interval" in page.locator("#runs").inner_text()
    )
    assert "again.png" in page.locator("#duplicates").inner_text()
    for width, height in ((390, 844), (844, 390)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(
            "[...document.querySelectorAll('html, .panel')].every(e => e.scrollWidth <= e.clientWidth)"
        )


def open_report(page, cli, *flags):
    page.goto(Path(cli("report", *flags, "--json")["report"]).absolute().as_uri())


BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
  for (let node; node = walker.nextNode();) {
    if (node.parentElement.closest("code, small, svg")) continue;
    for (const word of node.data.matchAll(/\\p{Script=Latin}{2,18}/gu)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(rect => Math.round(rect.top))).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


def test_trays_show_what_was_missed_and_invented_and_only_true_confusions(trays, cli, page):
    """Pork is labelled fish on one tray. On another, pork has no box, and fish has one on the bare tray."""
    labels = shutil.copytree(trays.folder / "yolo", Path("yolo")) / "labels"
    for number, lines in enumerate(["2 .25 .25 .5 .5", "2 .75 .75 .5 .5"], 100):
        tiny.draw_tray(Path(f"yolo/images/{number}.png"), ["红烧肉"], number)
        (labels / f"{number}.txt").write_text(lines)
    api.precompute("yolo", settings=(settings := trays.settings | {"dataset": "yolo"}))
    found = api.evaluate(api.train("locate", settings=settings), detailed=True)
    open_report(page, cli)
    keys = ("bill", "unattended", "unattended_right", "f1", "whole", "map50")
    assert page.locator(".tile b").all_inner_texts() == ["–" if found[k] is None else f"{found[k]:.1f}" for k in keys]
    rows = {tuple(row.locator("td").all_inner_texts()) for row in page.locator("#dishes tbody tr").all()}
    assert rows == {(d["name"], *(str(d[key]) for key in ("portions", "missed", "invented"))) for d in found["dishes"]}
    (confusion,) = page.locator("#confusions h3").all_inner_texts()
    assert confusion.startswith("Fish & <Chips> was taken for 红烧肉 in 1 of")
    assert page.locator("#confusions .box.missed").count() == 1 <= page.locator("#confusions .box.right").count()
    card = page.locator("#worst article", has_text="101.png")
    assert re.search("(?s)invented: 红烧肉.*missed: Fish", card.inner_text())
    for kind in ("missed", "invented"):
        box, key = card.locator(f".box.{kind}"), page.locator(f"#worst .legend .key.{kind}")
        assert len({each.evaluate("each => getComputedStyle(each).borderColor") for each in (box, key)}) == 1
    assert (
        "not checked" in page.locator("#review").inner_text() and "doubtful" not in page.locator("#review").inner_text()
    )
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate(BROKEN_WORDS) == [] and page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_model_folder_opens_on_the_verdict_of_its_history(models, cli, page):
    def learn(**options):
        return api.learn("photos", "model", backbone=models / "siglip", settings={"best.quick": True}, **options)

    def verdict():
        for age, record in enumerate(sorted(Path("model").rglob("run.json"))):
            os.utime(record, (age, age))
        open_report(page, cli, "--model", "model", "--log", Path(__file__).parent.parent / "formats/log-1.jsonl")
        return page.locator("#verdict").inner_text()

    tiny.save_menu(Path("photos"))
    first = Path(learn().run).name[5:11]
    for number in range(40):
        tiny.draw(Path(f"photos/Pho Bò/more {number}.png"), *tiny.MENU["soup"], seed=100 + number)
    refused = learn()
    loss, today = refused.before - refused.after, str(date.today())
    assert refused.refusal and loss > 10
    assert re.search(
        rf"(?s){first} has been live since {today}.*first model.*refused.*-{loss:.1f} points", said := verdict()
    )
    assert f"+{loss:.1f}" not in page.locator("body").inner_text() and refused.refusal[:40] in said
    second = Path(learn(force=True).run).name[5:11]
    assert re.search(rf"(?s){second} has been live.*worse than the one before.*-{loss:.1f} points.*forced", verdict())
    api.rollback("model")
    assert re.search(
        rf"{first} has been live.*rollback.*better than the one that was rolled.*\+{loss:.1f} p", verdict()
    )
    assert page.locator("#runs tbody th").all_inner_texts() == [f"rolled back {second}", f"live {first}"]
    assert all(today in row for row in page.locator("#runs tbody tr").all_inner_texts())
    assert [row.split() for row in page.locator("#days tbody tr").all_inner_texts()] == [
        ["2026-03-02", "worst", "2", "2", "(100.0%)", "1", "(50.0%)"],
        ["2026-03-01", "3", "1", "(33.3%)", "1", "(33.3%)"],
    ]
    assert (
        f"put the model {second} live. That model has since been rolled back." in page.locator("#verdict").inner_text()
    )
    links = page.locator("nav a").evaluate_all("links => links.map(link => link.hash.slice(1))")
    assert links == page.locator("section").evaluate_all("all => all.map(each => each.id)") and "history" in links
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate(BROKEN_WORDS) == []


def test_our_own_photos_that_were_turned_away_and_every_copy_of_a_photo_are_shown(plain, cli, page):
    tiny.save_menu(Path("photos"), 12)
    tiny.draw(Path("photos/soup/odd.png"), "deep-blue", "bar")
    for number in range(14):
        shutil.copy("photos/Pho Bò/0.png", f"photos/Pho Bò/copy-{number}.png")
    plain.precompute(dataset="photos")
    plain.train("best")
    open_report(page, cli)
    assert "odd.png" in page.locator("#turned-away").inner_text()
    group = page.locator("#duplicates article", has_text="15 photos").inner_text()
    assert all(f"copy-{number}.png" in group for number in range(14))
    assert all("best" in chart.inner_html() for chart in page.locator("#curves svg").all())


def test_the_verdict_is_of_what_is_served_and_green_only_for_good_news(models, cli, page):
    def learn(status=0):
        cli(
            "learn",
            "photos",
            "--out",
            "model",
            "--backbone",
            models / "siglip",
            "--set",
            "best.quick=true",
            status=status,
        )
        open_report(page, cli, "--model", "model")
        return page.locator("#verdict").inner_text(), page.locator("#verdict.good").count()

    tiny.save_menu(Path("photos"))
    good = learn()
    Path("photos/link").symlink_to("absent")
    said, is_green = learn(status=1)
    assert "stopped with an error" in said and (good[1], is_green) == (1, 0)
    Path("photos/link").unlink()
    assert learn() == good
    cli("menu", "remove", "soup")
    times = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day) for day in range(120))
    entries = [Entry(event="answer", id=str(time), time=time, dishes=["soup"]).model_dump_json() for time in times]
    for name, own in {"log.1": entries[:100], "log": entries[100:]}.items():
        Path(name).write_text("\n".join(own))
    open_report(page, cli, "--model", "model", "--log", "log", "--log", "log.1")
    assert (
        "1 change to the menu waits" in page.locator("#verdict").inner_text()
        and "soup" in page.locator("#dishes").inner_text()
    )
    assert "its own 32 cross-validated photos" in page.locator("header").inner_text()
    assert "14 of 120 days" in page.locator("#days").inner_text() and page.locator("#days svg").count() == 1


def test_confusions_count_both_ways_and_runs_go_by_the_settings_that_differ(plain, cli, page, monkeypatch):
    tiny.save_menu(Path("photos"), 14)
    misfiled = [("soup", "Pho Bò")] * 2 + [("Pho Bò", "soup")] * 2 + [("红烧肉", "Fish & <Chips>")] * 3
    for number, (dish, folder) in enumerate(misfiled):
        shutil.move(f"photos/{dish}/{number}.png", f"photos/{folder}/misfiled {number}.png")
    plain.precompute(dataset="photos")
    for ridge in (1, 2):
        plain.train("best", {"closed_form.text_ridge": ridge})
    monkeypatch.setattr("pipeline.workflows.report.gallery.CONFUSIONS", 1)
    open_report(page, cli)
    (heading,) = page.locator("#confusions h3").all_inner_texts()
    assert heading.count("in 2 of its 14") == 2 and "The first 1 of 2" in page.locator("#confusions").inner_text()
    assert page.locator("#runs tbody th").all_inner_texts() == [f"best closed_form.text_ridge={n}.0" for n in (1, 2)]
