"""The folder of corrections, through the service and on its own."""

import os
import shutil
import socket
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pipeline import api
from pipeline.data.corrections import NOTES, dish_name, file_name, note_path, read_corrections
from pipeline.serving import corrections
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.gate import Limits
from pipeline.serving.server import serve
from pipeline.utils.errors import PipelineError, Unwritable
from tests import tiny

FOLDER, ALL = Path("fixed"), 2**62


def correct(client, photo, dish, **options):
    return client.post("/corrections", files={"photo": photo.read_bytes()}, data={"dish": dish}, **options)


def stored():
    return sorted(path for path in Path().rglob("*") if path.is_file() and path.parent.name != NOTES)


def learned():
    return [row.written[2] for row in read_corrections(FOLDER).rows]


def test_corrections_are_stored_under_names_that_stay_names(serving, service, soup, cli):
    assert {reply.status_code for reply in (correct(service, soup, "soup"), service.get("/corrections"))} == {404}
    with serving("--corrections", "fixed", "--corrections-bytes", "9000") as client:
        for dish in ("../../up", "/etc/x", ".hidden", "a\\b: 50%", "SOUP", "Off Menu"):
            (said,), (path,) = correct(client, soup, dish).json()["dishes"], stored()
            assert path.parent.parent == FOLDER and path.read_bytes() == soup.read_bytes()
            assert dish_name(path.parent.name) == said == {"SOUP": "soup", "Off Menu": "off-menu"}.get(dish, dish)
        assert {correct(client, soup, dish).status_code for dish in ("", "..", "x" * 300, ["a", "b"])} == {422}
        assert correct(client, Path(__file__), "soup").status_code == 400
        assert correct(client, soup, "soup", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert correct(client, soup.with_name("1.png"), "soup").status_code == 507
        assert stored() == [path]


def test_they_are_listed_a_page_at_a_time_and_can_be_taken_back(serving, soup, cli):
    with serving("--corrections", "fixed", PIPELINE_API_KEY="k") as client:
        assert {client.get("/corrections").status_code, client.delete("/corrections/1").status_code} == {401}
        client.headers["X-API-Key"] = "k"
        photos = [soup, soup.with_name("1.png"), soup]
        first, second, third = (correct(client, *both).json() for both in zip(photos, ["soup", "tofu", "Pho Bò"]))
        assert client.get("/corrections").json() == [third, second, first]
        assert abs((datetime.now(UTC) - datetime.fromisoformat(third["time"])).total_seconds()) < 60
        assert client.get("/corrections?limit=2").json() == [third, second]
        assert client.get(f"/corrections?limit=2&before={second['id']}").json() == [first]
        assert client.get("/corrections?limit=0").status_code == 422
        assert learned() == ["tofu", "Pho Bò"]

        assert client.delete(f"/corrections/{third['id']}", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert client.delete(f"/corrections/{third['id']}").json() == third
        assert learned() == ["soup", "tofu"]
        assert {client.delete(f"/corrections/{id_}").status_code for id_ in (third["id"], "x", "9" * 30)} == {404}
        for correction in (first, second):
            client.delete(f"/corrections/{correction['id']}")
        assert client.get("/corrections").json() == stored() == []


def test_a_repeated_dish_on_a_tray_is_a_second_portion(serving, trays):
    api.export(trays.run, "out", cache=trays.cache)
    photo = tiny.draw_tray(Path("a.png"), ["Pho Bò", "Pho Bò", None, "红烧肉"])
    with serving("--corrections", "fixed", export=Path("out").absolute()) as client:
        dishes = correct(client, photo, ["pho bò", "红烧肉", "Pho Bò"]).json()["dishes"]
    assert dishes == learned() == ["Pho Bò", "红烧肉", "Pho Bò"] and read_corrections(FOLDER).several


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CorrectionStore(FOLDER, 10**6)


def test_taking_back_an_overruled_correction_leaves_the_later_one(store):
    first, second = (store.store(b"photo", "JPEG", [dish]) for dish in ("soup", "stew"))
    assert store.take_back(first.id) == first and learned() == ["stew"]
    assert store.take_back(second.id) == second and stored() == []
    assert store.store(b"photo", "JPEG", ["soup"]).id > second.id


@pytest.mark.parametrize("wrong_time", [5.0, 4e9])
def test_a_wrong_clock_changes_neither_the_order_nor_later_times(store, monkeypatch, wrong_time):
    store.store(b"one", "JPEG", ["soup"])
    with monkeypatch.context() as patch:
        patch.setattr(corrections.time, "time", lambda: wrong_time)
        store.store(b"two", "JPEG", ["pho"])
    assert store.store(b"three", "JPEG", ["a"]).time == pytest.approx(time.time(), abs=60)
    assert learned() == ["soup", "pho", "a"]


def test_saving_again_is_the_same_correction(store):
    first, again = (store.store(b"photo", "JPEG", dishes) for dishes in (["soup", "pho"], ["pho", "soup"]))
    assert (again.id, again.time) == (first.id, first.time) and len(store.latest(9, ALL)) == 1
    CorrectionStore(FOLDER, 10**6).take_back(first.id)
    assert store.latest(9, ALL) == learned() == stored() == []


def test_a_copy_without_hidden_files_or_times_keeps_the_counts(store):
    store.store(b"tray", "JPEG", ["soup", "soup", "pho", "soup"])
    shutil.copytree(FOLDER.rename("away"), FOLDER, ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copyfile)
    assert sorted(learned()) == ["pho", "soup", "soup", "soup"]


def test_an_older_backup_that_is_copied_over_the_folder_takes_nothing_away(store):
    store.store(b"photo", "JPEG", ["soup"])
    withdrawn = store.store(b"other", "JPEG", ["tofu"])
    shutil.copytree(FOLDER, "backup")
    store.store(b"photo", "JPEG", ["pho"])
    store.take_back(withdrawn.id)
    shutil.copytree("backup", FOLDER, dirs_exist_ok=True)
    assert learned() == ["pho"] and not read_corrections(FOLDER).several


@pytest.mark.parametrize("mount_point", [False, True])
def test_a_folder_that_is_unmounted_is_not_made_anew(store, mount_point):
    FOLDER.rename("away")
    if mount_point:
        FOLDER.mkdir()
    for work in (lambda: store.latest(9, ALL), lambda: store.store(b"photo", "JPEG", ["soup"])):
        with pytest.raises(Unwritable, match="is gone"):
            work()
    assert FOLDER.exists() == mount_point and not list(FOLDER.glob("*"))


@pytest.mark.parametrize("step, expected", [("write_files", "soup"), ("unlink", "stew")])
def test_a_kill_leaves_one_correction_or_the_other(store, monkeypatch, step, expected):
    def die(*_):
        raise KeyboardInterrupt

    store.store(b"photo", "JPEG", ["soup"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        unlink = Path.unlink
        if step == "unlink":
            patch.setattr(Path, step, lambda path: die() if path.suffix == ".jpg" else unlink(path))
        else:
            patch.setattr(corrections, step, die)
        store.store(b"photo", "JPEG", ["stew"])
    assert learned() == [expected]


def test_the_folders_have_the_last_word(store):
    for content, dish in ((b"one", "a/b"), (b"two", "tofu"), (b"three", "gone")):
        store.store(content, "JPEG", [dish])
    (FOLDER / "tofu").rename(FOLDER / "bean curd")
    shutil.rmtree(FOLDER / "gone")
    for dish in ("a%2Fb/day 1", "100%beef", "unlabeled"):
        tiny.draw(FOLDER / dish / "by hand.png")
    assert sorted(learned()) == ["100%beef", "a/b", "a/b", "bean curd", "unlabeled"]
    assert len(store.latest(9, ALL)) == 2


def test_photos_from_before_the_notes_are_given_some(store):
    for age, dish in enumerate(["soup", "a%2Fb"]):
        (path := FOLDER / dish / file_name(dish.encode(), "jpg")).parent.mkdir()
        path.write_bytes(dish.encode())
        os.utime(path, (0, 1000 - age))
    found = CorrectionStore(FOLDER, 10**6).latest(9, ALL)
    assert [(each.dishes, each.time) for each in found] == [(["soup"], 1000), (["a/b"], 999)]


def test_there_is_room_again_once_photos_are_moved_away(store):
    store.most_bytes = 2 * corrections.LEAST_BYTES
    for content in (b"one", b"two", b"two"):
        store.store(content, "JPEG", ["soup"])
    with pytest.raises(Unwritable, match="at its cap"):
        store.store(b"three", "JPEG", ["soup"])
    (FOLDER / "soup").rename("away")
    store.store(b"three", "JPEG", ["soup"])
    assert learned() == ["soup"]


@pytest.mark.parametrize(("old", "new", "message"), [(": 2,", ": 3,", "newer release"), ("soup", "soap", "is damaged")])
def test_a_note_that_is_damaged_or_newer_is_refused(store, old, new, message):
    store.store(b"photo", "JPEG", ["soup"])
    note_path(FOLDER, 1).write_text(note_path(FOLDER, 1).read_text().replace(old, new))
    with pytest.raises(PipelineError, match=message):
        read_corrections(FOLDER)


def test_another_site_is_known_by_its_origin_where_browsers_say_no_more(serving, soup, cli):
    with serving("--corrections", "fixed", "--allow-origin", "http://till.example") as client:
        for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
            assert correct(client, soup, "soup", headers={"Origin": origin}).status_code == 403
        assert not stored()
        proxied = {"Origin": "http://canteen.example:81", "X-Forwarded-Host": "canteen.example:81"}
        for headers in ({"Origin": str(client.base_url).rstrip("/")}, {"Origin": "http://till.example"}, proxied, {}):
            saved = correct(client, soup, "soup", headers=headers)
            assert saved.status_code == 200
        foreign = client.delete(f"/corrections/{saved.json()['id']}", headers={"Origin": "http://other.example"})
        assert foreign.status_code == 403 and stored()


def test_without_a_key_it_answers_only_under_this_machines_names(serving, service):
    ours = ["localhost:8000", "[::1]:8000", "192.168.1.9", socket.gethostname().upper()]
    for hosts, status in ((ours, 200), (["other.example", "localhost.other.example", "127.0.0.1.example:80"], 403)):
        assert {service.get(path, headers={"Host": h}).status_code for h in hosts for path in ("/", "/menu")} == {
            status
        }
    with serving(PIPELINE_API_KEY="k") as client:
        assert client.get("/menu", headers={"Host": "other.example", "X-API-Key": "k"}).status_code == 200


def test_beyond_loopback_corrections_need_a_key(monkeypatch, cli):
    monkeypatch.delenv("PIPELINE_API_KEY", raising=False)
    with pytest.raises(PipelineError, match="Set PIPELINE_API_KEY"):
        serve(Path("absent"), "0.0.0.0", 0, Limits(), FOLDER)
    assert not FOLDER.exists()


def test_lost_and_found_is_passed_over(store, monkeypatch):
    (FOLDER / "lost+found").mkdir()
    stat = Path.stat

    def locked(path, **options):
        assert path.parent.name != "lost+found", "Only root may look in there."
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", locked)
    assert CorrectionStore(FOLDER, 10**6).store(b"photo", "JPEG", ["soup"]).id == 1
