"""`report`: one page that needs no other file, and figures in which users' text stays text."""

import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from cnn_raw import fit, load_run
from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.analysis.report_page import draw_scores, write_report
from cnn_raw.analysis.scores import Scores
from cnn_raw.errors import UserError
from cnn_raw.figures import classes, make_room
from cnn_raw.figures.canvas import canvas
from cnn_raw.figures.curves import Curves, draw_curves, draw_together
from cnn_raw.figures.gallery import Tile, draw_tiles
from cnn_raw.figures.pages import without_folders
from cnn_raw.recipes import resolve

FIGURES = (
    "accuracy activation_norm class_scores confusion confusion_normalized dead_units feature_maps filters "
    "gradient_norm loss mistakes predictions top_k update_ratio"
)

COLLAPSING = """
from cnn_raw import nn, preset

class Blind(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return 0 * x

def make(note={note!r}):
    def net(classes):
        return nn.Sequential(nn.Conv2D(8, 5, stride=2), nn.GlobalAvgPool(), nn.Dense(classes), Blind())

    def metrics(model, x, targets):
        return {{"<i>half": 0.5}}

    return preset("raw").replace(model=net, metrics=metrics, select="last", keep_every=1, layer_stats=False)
"""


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


def test_a_page_tells_its_epoch_its_own_metrics_and_a_collapse_but_no_folder(odd_run, tmp_path):
    (idea := tmp_path / "idea.py").write_text(COLLAPSING.format(note=f"see {tmp_path}/notes.txt"))
    recipe = resolve(f"{idea}:make").replace(data=f"{odd_run.recipe.data}/", init_from=odd_run.path, epochs=2)
    fit(recipe, tmp_path / "run", eager=True, quiet=True)
    run = load_run(f"{tmp_path}/run@1", trust_code=True, kernels="plain")
    texts = Page(write_report(run)).texts
    text = " ".join(texts)
    assert (
        str(tmp_path.parent) not in text
        and tmp_path.name not in text
        and odd_run.path.parent.name not in text
    )
    assert "Recipe idea.py:make, trained on photos" in text and "images of photos" in text
    assert "epoch 1 of 2. The run kept epoch 2." in text
    assert "collapsed: it calls 100% of the images $x$" in text
    assert texts[texts.index("<i>half") + 1] == "0.5" and any(
        run.path.glob("report_epoch_*/figures/own_metrics.png")
    )


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/me/my photos/", "my photos"),
        (r"C:\Users\me\idea.py:make", "idea.py:make"),
        (["~/a/b", "../../c/d", 3], "b, d, 3"),
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_a_path_loses_its_folders(value, shown):
    assert without_folders(value) == shown


def test_curves_show_own_metrics_and_the_loss_within_an_epoch(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    history = [
        {"epoch": 1, "train_loss": 2.0, "val_loss": None, "train_$k$": 5, "train_seconds": 1.0},
        {"epoch": 2, "train_loss": 1.0, "val_loss": None, "val_$k$": 6, "sparsity": 0.5, "phase": "late"},
    ]
    draw_curves(history, tmp_path / "one.pdf", [{"epoch": 0.5, "train_loss": 3.0}])
    other = [{"epoch": 1, "train_loss": 4.0}]
    draw_together({"_a": [Curves(history), Curves(other)], "b": [Curves(history)]}, [tmp_path / "all.pdf"])
    one, together = (
        {a.get_title(): [line.get_xydata().tolist() for line in a.lines] for a in f.axes} for f in figures
    )
    assert one == {
        "Loss": [[[0.5, 3]], [[1, 2], [2, 1]]],
        "Accuracy": [],
        "$k$": [[[1, 5]], [[2, 6]]],
        "sparsity": [[[2, 0.5]]],
    }
    assert together["Training loss"] == [[[1, 3]], [[1, 2], [2, 1]]]
    assert [text.get_text() for text in figures[1].legends[0].texts] == ["_a", "b"]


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
