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
    assert events == [report.as_uri()]
    assert page.locator("#runs tbody th").all_inner_texts() == ["zero-shot", "prompts", "fusion", "debias"]
    shown = page.locator("#runs tbody tr:last-child .strong").all_inner_texts()
    assert shown == [f"{fresh.evaluate(runs[1], world=world)['auc']:.1f}" for world in ("closed", "real")]
    assert (page.locator("svg").count(), page.locator("#grid td.unseen").count()) == (5, 3)
    assert NASTY in page.locator("#grid").inner_text()
    assert page.locator("#confusions tbody tr").count() > 0
    assert page.locator("#wrong article").first.locator("figcaption").all_inner_texts() == [
        "original",
        "foreground",
        "depth",
        "attention",
    ]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 32)")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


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
    assert page.locator("#confusions tbody td").all_inner_texts()[:3] == ["红烧肉", "Pho Bò", "1 of 9"]
    assert "misfiled.png" in page.locator("#worst article").first.inner_text()
    assert page.locator("#worst img").count() == 1
