"""The report in headless Chromium."""

import pytest

from tests.app.report.histories import make_folder, make_history, make_record, names_of

HOSTILE = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7*7 }}${alert(1)}<!--",
    "__proto__",
    "W" * 600,
]


def pixel(page, band, column, row):
    read = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator("canvas").nth(band).evaluate(read, [column, row])[:3]


def is_red(colour):
    return colour[0] > colour[2] + 60


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "run", make_history(workers=10, rounds=15), status="finished", planned_rounds=15)


@pytest.mark.parametrize("width", [1280, 380])
def test_it_shows_curves_verdicts_bytes_and_time(show, folder, width):
    page = show(folder, width=width)
    titles = [f"{metric} against {what}" for metric in ("accuracy", "loss") for what in ("rounds", "bytes")]
    assert page.locator("#learning h3").all_inner_texts() == titles
    lines = page.locator("#learning polyline").all()
    assert [len(line.get_attribute("points").split()) for line in lines] == [15] * 4
    figures = page.inner_text(".figures")
    assert "70%" in figures and "1 of 10" in figures and "worker-3" in figures and "in place of 120 MB" in figures
    assert [is_red(pixel(page, 0, column, 0)) for column in range(4)] == [False, False, True, True]
    assert not is_red(pixel(page, 0, 14, 1))
    attacker = page.locator("#workers tbody tr").first.locator("td").all_inner_texts()
    assert attacker[1:3] == ["15", "13"]
    assert {"22.5 kB", "21 kB", "400 kB", "12 MB"} <= set(attacker)
    assert "screening\n1.5 s" in page.inner_text("#time").replace("\n\n", "\n")


def test_it_plots_the_ratio_and_its_cost(show, tmp_path):
    rates = [{"ratio": 100 * n, "cost": n / 1000, "blur": 0, "sensitivity": 1, "measured": True} for n in range(1, 6)]
    page = show(
        make_folder(
            tmp_path / "run", [make_record(n, names_of(3), set(), rate=rate) for n, rate in enumerate(rates, 1)]
        )
    )
    assert page.locator("#compression h3").all_inner_texts() == [
        "Ratio of the payloads",
        "Rise in loss from a round's noise, measured",
    ]
    for line in page.locator("#compression polyline").all():
        heights = [float(point.split(",")[1]) for point in line.get_attribute("points").split()]
        assert heights == pytest.approx([heights[0] + n * (heights[4] - heights[0]) / 4 for n in range(5)], abs=0.2)
        assert heights[0] > heights[4] + 100


def test_a_click_on_the_map_opens_that_rounds_scores(show, folder):
    page = show(folder)
    assert "9 kept, 1 flagged. Threshold 2.5" in page.inner_text("#round")
    line = float(page.get_attribute("#round .threshold", "y1"))
    above = [float(dot.get_attribute("cy")) < line for dot in page.locator("#round circle").all()]
    assert above == [True] + [False] * 9
    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    page.mouse.click(box["x"] + box["width"] * 1.5 / 15, box["y"] + 5)
    assert "Scores in round 2," in page.inner_text("#round")
    assert "10 kept." in page.inner_text("#round")
    assert page.inner_text("#tip").split("\n")[:3] == ["worker-3", "Round 2", "kept"]


def test_hostile_text_stays_text(show, tmp_path):
    refused = [{"worker": text, "kind": "error", "reason": text, "times": 1} for text in HOSTILE]
    changes = {"refused": refused, "metrics": dict.fromkeys(HOSTILE, 0.5), "note": HOSTILE[0]}
    records = [make_record(number, HOSTILE, HOSTILE[:2], **changes) for number in range(1, 6)]
    folder = make_folder(tmp_path / "<img src=x>&amp;", records, status="failed", error=HOSTILE[1])
    page = show(folder)
    assert page.title().startswith("<img src=x>&amp;")
    assert sorted(page.locator("#workers .name").all_text_contents()) == sorted(HOSTILE)
    assert f"{HOSTILE[1]} against rounds" in page.locator("#learning h3").all_text_contents()
    page.hover(".map", position={"x": 600, "y": 20})
    assert f"refused as error: {HOSTILE[0]}" in page.inner_text("#tip")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_several_runs_are_compared(show, folder, tmp_path):
    other = make_folder(tmp_path / "other" / "run", make_history(workers=200, rounds=5))
    empty = make_folder(tmp_path / "empty", [])
    page = show(folder, other, empty)
    assert page.locator("#comparison tbody .name").all_inner_texts() == ["run", "other/run", "empty"]
    assert page.locator("#learning svg").first.locator("polyline").count() == 2
    assert "accuracy against bytes (log)" in page.inner_text("#learning")
    page.click("nav button:has-text('other/run')")
    assert "20 of 200" in page.inner_text(".figures")


def test_a_thousand_workers_stay_readable(show, tmp_path):
    page = show(make_folder(tmp_path / "run", make_history(workers=1000, rounds=8)))
    assert page.evaluate("document.documentElement.scrollHeight") < 3500
    assert is_red(pixel(page, 1, 7, 0)) and not is_red(pixel(page, 1, 7, 259))
    assert page.locator("#round circle").count() == 1000
    page.fill("#screening input[type=search]", "worker-993")
    assert page.get_attribute("canvas", "height") == "1" and is_red(pixel(page, 0, 7, 0))
    page.fill("#workers input", "worker-99")
    assert page.locator("#workers tbody tr").count() == 11


def test_one_flag_in_two_thousand_rounds_can_be_seen(show, tmp_path):
    names = names_of(4)
    records = (make_record(number, names, names[:1] if number == 1234 else ()) for number in range(1, 2001))
    page = show(make_folder(tmp_path / "run", records))
    reds = page.locator("canvas").evaluate(
        """canvas => {
            const data = canvas.getContext('2d').getImageData(0, 0, canvas.width, 1).data;
            const columns = [...Array(canvas.width).keys()];
            return columns.filter(x => data[4 * x] > data[4 * x + 2]).map(x => x / canvas.width);
        }"""
    )
    assert reds == [pytest.approx(1234 / 2000, abs=0.002)]
    page.fill("#round input", "1233")
    assert "3 kept, 1 flagged" in page.inner_text("#round")


def test_the_map_can_be_narrowed_to_some_rounds(show, folder):
    page = show(folder, mapped=range(7, 10))
    assert page.get_attribute("canvas", "width") == "3"
    assert "Scores in round 9," in page.inner_text("#round")
    page.hover(".map", position={"x": 200, "y": 5})
    assert "Round 7" in page.inner_text("#tip")
    assert "none of the rounds" in show(folder, mapped=range(50, 60)).inner_text("#screening")


def test_runs_with_little_to_show(show, tmp_path):
    assert "No round has been committed" in show(make_folder(tmp_path / "none", [])).inner_text("main")
    unscored = {"outcome": "kept", "score": None, "threshold": None, "deviation": None, "reason": ""}
    page = show(make_folder(tmp_path / "one", [make_record(1, ["a"], metrics={}, verdicts={"a": unscored})]))
    assert "No metrics" in page.inner_text("#learning")
    assert "Nobody was scored" in page.inner_text("#round")


def test_extreme_numbers_are_drawn(show, tmp_path):
    records = [make_record(number, names_of(4), metrics={"loss": 1e300, "r2": -0.0}) for number in (1, 2)]
    records[0]["metrics"]["loss"] = 1e-300
    for verdict, score in zip(records[1]["verdicts"].values(), (1e300, -1e300, 1e-300, 0.0), strict=True):
        verdict["score"] = score
    assert show(make_folder(tmp_path / "run", records)).locator("#round circle").count() == 4
