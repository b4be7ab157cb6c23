"""The report, in a real browser."""

import shutil
from pathlib import Path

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


def test_trays_are_shown_with_their_boxes(trays, cli, page):
    page.goto(Path(cli("report", "--run", trays.run, "--cache", trays.cache, "--json")["report"]).absolute().as_uri())
    found = trays.evaluate(trays.run)
    assert page.locator(".tile b").all_inner_texts() == [f"{found[key]:.1f}" for key in ("f1", "whole", "map50")]
    assert page.locator("#right .box").count() == page.locator("#right .guess").count() > 0
