"""`report`: one page that needs no other file, and figures in which users' text stays text."""

import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from cnn_raw.analysis import charts
from cnn_raw.analysis.canvas import canvas
from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.analysis.metrics import Scores
from cnn_raw.analysis.report_page import write_report

FIGURES = (
    "class_scores confusion confusion_normalized curves feature_maps filters layer_statistics mistakes "
    "predictions top_k"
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


def test_dollar_signs_are_drawn_and_not_read_as_math(tmp_path):
    widths = []
    for name in ("x", "$x$", r"$\nonsense{$"):
        with canvas(tmp_path / "name.png", 1, 1) as figure:
            figure.text(0, 0, name)
        with Image.open(tmp_path / "name.png") as image:
            widths.append(image.width)
    assert widths[0] + 15 < widths[1] < widths[2]


def test_the_confusion_figure_holds_the_counts_and_their_shares(drawn, tmp_path):
    scores = Scores(np.repeat([0, 1], [40, 10]), np.repeat([0, 1], [30, 20]), ["a", "b"])
    for normalized, expected in ((False, ["30", "10", "10"]), (True, ["75", "25", "100"])):
        charts.draw_confusion(scores, tmp_path / "c.png", normalized=normalized)
        assert [text for text in drawn["c.png"] if text.isdigit()] == expected


def test_of_many_classes_the_weakest_hundred_are_named(drawn, tmp_path):
    labels, names = np.arange(1000), [f"class {k}" for k in range(1000)]
    scores = Scores(labels, np.r_[labels[:900], np.roll(labels[900:], 1)], names)
    charts.draw_confusion(scores, tmp_path / "c.png", normalized=True)
    assert {text for text in drawn["c.png"] if text.startswith("class")} == set(names[900:])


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
