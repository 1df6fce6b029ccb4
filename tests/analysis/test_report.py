"""`report`: one page that needs no other file, and figures in which users' text stays text."""

import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.analysis.report_page import draw_scores, write_report
from cnn_raw.analysis.scores import Scores
from cnn_raw.errors import UserError
from cnn_raw.figures import classes, make_room
from cnn_raw.figures.canvas import canvas
from cnn_raw.figures.gallery import Tile, draw_tiles

FIGURES = (
    "accuracy activation_norm class_scores confusion confusion_normalized dead_units feature_maps filters "
    "gradient_norm loss mistakes predictions top_k update_ratio"
)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def page(odd_run, tmp_path_factory):
    return write_report(odd_run, tmp_path_factory.mktemp("report"))


@pytest.fixture
def drawn(monkeypatch):
    """The text of each figure, by file name. Nothing is rendered."""
    texts = {}

    def note(figure, path, **options):
        texts[path.name] = [text.get_text() for text in figure.findobj(Text) if text.get_text()]

    monkeypatch.setattr(Figure, "savefig", note)
    return texts


def test_the_page_stands_alone_and_each_figure_is_a_file(odd_run, page):
    assert sorted(path.stem for path in (page.parent / "figures").iterdir()) == FIGURES.split()
    parsed = Page(page)
    sources = [value for _, given in parsed.tags for key, value in given.items() if key in ("src", "href")]
    assert sources and all(source.startswith("data:image/png;base64,") for source in sources)
    assert f"{odd_run.result['val_accuracy']:.2%}" in parsed.texts


def test_names_stay_text_in_the_page(odd_run, page):
    parsed = Page(page)
    assert {*odd_run.class_names, "<b>run"} <= set(parsed.texts)
    assert not {"script", "b"} & {tag for tag, _ in parsed.tags}


def test_the_mistakes_are_the_most_confident_ones_first(odd_run, page):
    evaluation = evaluate_run(odd_run)
    wrong = evaluation.confidence[evaluation.scores.labels != evaluation.scores.predicted]
    texts = Page(page).texts
    shown = texts[texts.index("The most confident mistakes") : texts.index("The likeliest classes")]
    assert len(wrong) > 1
    assert [text for text in shown if text.endswith("%")] == [f"{p:.1%}" for p in sorted(wrong, reverse=True)]


@pytest.mark.parametrize("name", ["report.html", "figures/loss.png", "figures/mistakes.png"])
def test_a_users_file_of_the_same_name_is_left_alone(odd_run, page, name, tmp_path):
    shutil.copytree(page.parent, tmp_path, dirs_exist_ok=True)
    make_room(*tmp_path.rglob("*.*"))  # an earlier report may be replaced
    (tmp_path / name).write_text("my thesis")
    with pytest.raises(UserError, match=f"{name}.*another --out"):
        write_report(odd_run, tmp_path)
    assert (tmp_path / name).read_text() == "my thesis"


def test_the_last_layer_statistics_are_those_that_training_recorded(odd_run, page):
    texts, last = Page(page).texts, odd_run.layer_history[-1]
    row = texts[texts.index("The last epoch as a table") :]
    expected = [f"{last[key]:.1e}" for key in ("activation_norm", "gradient_norm", "update_ratio")]
    assert row[row.index(last["layer"]) + 1 :][:3] == expected


def test_dollar_signs_are_drawn_and_not_read_as_math(tmp_path):
    widths = []
    for name in ("x", "$x$", r"$\nonsense{$"):
        with canvas(tmp_path / "name.png", 1, 1) as figure:
            figure.text(0, 0, name)
        with Image.open(tmp_path / "name.png") as image:
            widths.append(image.width)
    assert widths[0] + 15 < widths[1] < widths[2]


def test_names_stay_text_in_each_figure(odd_run, drawn, tmp_path):
    names, picture = odd_run.class_names, Image.new("RGB", (8, 8))
    classes.draw_confusion(names, np.eye(5), tmp_path / "confusion", "")
    classes.draw_class_bars(names, {"train": np.ones(5)}, tmp_path / "bars", "")
    classes.draw_top_classes([classes.Ranking(picture, "", dict.fromkeys(names, 0.2))], tmp_path / "top")
    draw_tiles([Tile(picture, (name,)) for name in names], tmp_path / "tiles", "")
    assert [set(names) - set(texts) for texts in drawn.values()] == [set()] * 4


def test_japanese_is_drawn_in_a_font_that_has_it(tmp_path):
    if not any("CJK" in font.name for font in font_manager.fontManager.ttflist):
        pytest.skip("needs a font such as Noto Sans CJK")
    for name in "猫犬":  # with no such font, both would be the same box
        with canvas(tmp_path / f"{name}.png", 1, 1, words=[name]) as figure:
            figure.text(0, 0, name)
    assert (tmp_path / "猫.png").read_bytes() != (tmp_path / "犬.png").read_bytes()


def test_the_confusion_figure_holds_the_counts_and_their_shares(drawn, tmp_path):
    scores = Scores(np.repeat([0, 1], [40, 10]), np.repeat([0, 1], [30, 20]), ["a", "b"])
    draw_scores(scores, {name: tmp_path / name for name in FIGURES.split()})
    assert [text for text in drawn["confusion"] if text.isdigit()] == ["30", "10", "10"]
    assert [text for text in drawn["confusion_normalized"] if text.isdigit()] == ["75", "25", "100"]


def test_of_many_classes_the_weakest_hundred_are_named(drawn, tmp_path):
    labels, names = np.arange(1000), [f"class {k}" for k in range(1000)]
    scores = Scores(labels, np.r_[labels[:900], np.roll(labels[900:], 1)], names)
    draw_scores(scores, {name: tmp_path / name for name in FIGURES.split()})
    assert {text for text in drawn["confusion"] if text.startswith("class")} == set(names[900:])


def test_in_a_browser_nothing_runs_loads_or_overflows(page):
    api = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
    with api.sync_playwright() as playwright:
        program = shutil.which("chromium") or playwright.chromium.executable_path
        if not shutil.which(program):
            pytest.skip("needs Chromium")
        tab = playwright.chromium.launch(executable_path=program).new_page()
        events = []
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        tab.goto(page.as_uri())
        assert len(events) == 1
        for width in (375, 1280):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert "<script>" in tab.inner_text("body")
