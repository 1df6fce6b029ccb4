"""`predict`: the same probabilities by every route, and output that harms no file."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from cnn_raw import fit, load_run, predict
from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.analysis.prediction import Predictions, predict_files
from cnn_raw.analysis.report_page import write_report
from cnn_raw.errors import UserError
from cnn_raw.text import printable


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def write_pixels(path, images):
    header = ",".join(f"pixel{k}" for k in range(images[0].size))
    np.savetxt(path, images.reshape(len(images), -1), "%d", ",", header=header, comments="")
    return path


@pytest.fixture(scope="module")
def held_out(digits_run):
    return digits_run.dataset().test.subset(slice(12))


def test_a_test_image_gets_the_same_probabilities_as_a_png_and_as_a_csv_row(digits_run, held_out, tmp_path):
    for k, image in enumerate(held_out.images):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{k:02}.png")
    evaluation = evaluate_run(digits_run)
    labels = [digits_run.class_names[c] for c in evaluation.scores.predicted[:12]]
    for source in (tmp_path, write_pixels(tmp_path / "pixels.csv", held_out.images)):
        found = predict_files(digits_run, source, top=99)
        assert found.labels[:, 0].tolist() == labels
        np.testing.assert_allclose(found.probabilities[:, 0], evaluation.confidence[:12], atol=1e-5)
        expected = -np.sort(-digits_run.predict(held_out.images))
        np.testing.assert_allclose(found.probabilities, expected, atol=1e-5)


@pytest.mark.parametrize("normalize", ["minmax", "standard", "sample_standard", "zca"])
def test_a_photo_goes_through_the_runs_own_normalizer(odd_run, normalize, tmp_path):
    recipe = odd_run.recipe.replace(normalize=normalize, epochs=1, layer_stats=False)
    run = fit(recipe, tmp_path / "run", eager=True, quiet=True)
    evaluation = evaluate_run(run)
    for k, image in enumerate(evaluation.split.images):
        Image.fromarray(image).save(tmp_path / f"{k}.png")
    reopened = load_run(run.path, recipe=recipe, kernels="plain")
    found = predict_files(reopened, sorted(tmp_path.glob("*.png")))
    np.testing.assert_allclose(found.probabilities[:, 0], evaluation.confidence, atol=1e-5)


@pytest.mark.parametrize(
    ("paper", "ink", "kind", "words"),
    [
        ("white", "black", "png", "inverted, cropped and centred"),
        ((0, 0, 0, 0), "black", "png", "inverted, cropped and centred"),
        ("tan", "navy", "jpg", "inverted, cropped and centred"),
        ("black", "white", "png", "images cropped and centred"),
    ],
)
def test_a_large_digit_off_centre_is_reframed_and_the_output_says_so(
    digits_run, paper, ink, kind, words, tmp_path, capsys
):
    test = digits_run.dataset().test
    chances = digits_run.predict(test)
    surest = chances.argmax(0)  # of each class
    for k, image in enumerate(test.take(surest)):
        photo = Image.new("RGB" if kind == "jpg" else "RGBA", (900, 600), paper)
        photo.paste(ink, (560, 40), ImageOps.scale(Image.fromarray(image[..., 0]), 11))
        photo.save(tmp_path / f"{k}.{kind}")
    assert predict.main([str(digits_run.path), str(tmp_path), "--kernels", "plain"]) == 0
    note, _, *rows = capsys.readouterr().out.splitlines()
    assert words in note
    assert [row.split()[-2] for row in rows] == [str(c) for c in chances[surest].argmax(1)]


def test_the_command_keeps_input_order_and_writes_a_submission(digits_run, held_out, tmp_path, capsys):
    names = [str(tmp_path / name) for name in ("b.png", "a, with a comma.png")]
    for name, image in zip(names, held_out.images, strict=False):
        Image.fromarray(image[..., 0]).save(name)
    labels = [digits_run.class_names[c] for c in digits_run.predict(held_out).argmax(1)]
    command, output = [str(digits_run.path), "--kernels", "plain"], tmp_path / "new" / "out.csv"

    assert predict.main([*command, *names, "--output", str(output), "--top", "2"]) == 0
    header, *rows = rows_of(output)
    assert header == ["input", "label", "probability", "label_2", "probability_2"]
    assert [row[:2] for row in rows] == [[names[0], labels[0]], [names[1], labels[1]]]

    pixels = write_pixels(tmp_path / "test.csv", held_out.images)
    assert predict.main([*command, str(pixels), "--format", "kaggle", "--output", str(output)]) == 0
    assert rows_of(output) == [["ImageId", "Label"], *([str(k), c] for k, c in enumerate(labels, 1))]

    before = output.read_bytes()
    assert predict.main([*command, str(tmp_path / "absent.png"), "--output", str(output)]) == 2
    assert "absent.png" in capsys.readouterr().err
    assert output.read_bytes() == before


@pytest.mark.parametrize("output", ["test.csv", "link.csv", "."])
def test_the_output_never_replaces_an_input(digits_run, held_out, output, tmp_path, capsys):
    pixels = write_pixels(tmp_path / "test.csv", held_out.images)
    (tmp_path / "link.csv").symlink_to(pixels)
    before = pixels.read_bytes()
    assert predict.main([str(digits_run.path), str(pixels), "--output", str(tmp_path / output)]) == 2
    assert "Choose another --output" in capsys.readouterr().err
    assert pixels.read_bytes() == before


def test_names_stay_text_in_the_csv_and_on_the_terminal(tmp_path):
    plain = ["<script>", "$x$", "日本語", 'a,"b"', "two\nlines", "-1", "\x1b[2J"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]
    names = plain + formulas
    predictions = Predictions(names, np.array(names, object)[:, None], np.ones((len(names), 1)), ())
    predictions.save(tmp_path / "out.csv")
    expected = plain + ["'" + name for name in formulas]
    assert rows_of(tmp_path / "out.csv")[1:] == [[name, name, "1.000000"] for name in expected]
    assert len(str(predictions).splitlines()) == 1 + len(names)
    assert "\x1b" not in str(predictions)


def test_odd_names_of_classes_and_files_reach_the_csv(odd_run, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(odd_run.recipe.data, "=1+1"))
    predict_files(odd_run, "=1+10.png", top=5).save(tmp_path / "out.csv")
    name, *cells = rows_of(tmp_path / "out.csv")[1]
    assert name == "'=1+10.png"
    assert set(cells[::2]) == {*odd_run.class_names, "'=1+1"} - {"=1+1"}


@pytest.mark.parametrize("kaggle", [True, False])
def test_only_unedited_predictions_are_replaced(tmp_path, kaggle):
    predictions, path = Predictions(["a.png"], np.array([["7"]]), np.ones((1, 1)), ()), tmp_path / "truth.csv"
    path.write_text(predictions.csv(kaggle=kaggle))  # the user's own, and just like ours
    with pytest.raises(UserError, match="Choose another --output"):
        predictions.save(path, kaggle=kaggle)
    path.unlink()
    predictions.save(path), predictions.save(path, kaggle=kaggle)
    path.write_text(corrected := path.read_text().replace("7", "1"))
    with pytest.raises(UserError, match="Choose another --output"):
        predictions.save(path, kaggle=kaggle)
    assert path.read_text() == corrected


@pytest.mark.parametrize(
    ("heading", "ids"), [("id", ["0", "1", "2"]), ("sample_id", ["b7", "007", "\x1b[2J"])]
)
def test_a_submission_keeps_the_files_ids_as_text(digits_run, held_out, heading, ids, tmp_path, capsys):
    lines = write_pixels(tmp_path / "test.csv", held_out.images[:3]).read_text().splitlines()
    (tmp_path / "test.csv").write_text(
        "".join(f"{a},{b}\n" for a, b in zip([heading, *ids], lines, strict=True))
    )
    assert (
        predict.main(
            [str(digits_run.path), str(tmp_path / "test.csv"), "--format", "kaggle", "--kernels", "plain"]
        )
        == 0
    )
    header, *rows = capsys.readouterr().out.splitlines()
    assert (header, [row.split(",")[0] for row in rows]) == (f"{heading},Label", [*map(printable, ids)])


def test_the_figures_of_a_report_are_no_inputs(odd_run, tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "photo.png")
    write_report(odd_run, tmp_path / "report")
    assert predict_files(odd_run, tmp_path).inputs == [str(tmp_path / "photo.png")]
