import gzip

import numpy as np
import pytest
from data_samples import digits, faces_table, names_of, pictures, table, text

from cnn_raw.data import limits, load_dataset, read_inputs
from cnn_raw.data.readers import tables
from cnn_raw.errors import UserError

IMAGES, LABELS = digits()
HEADER, *ROWS = TABLE = table(IMAGES, LABELS)
LAST = [[*row[1:], row[0]] for row in TABLE]
NUMBERS = [str(k) for k in range(785)]


def indexed(rows, title):
    return [[title, *rows[0]], *([str(k), *row] for k, row in enumerate(rows[1:]))]


def pixels_as(style, rows=ROWS):
    return [[row[0], *(style(int(cell)) for cell in row[1:])] for row in rows]


SPELLINGS = {
    "clean": text(TABLE),
    "no header": text(ROWS),
    "1x1 names": text([["label", *(f"{i}x{j}" for i in range(1, 29) for j in range(1, 29))], *ROWS]),
    "upper case": text(TABLE).upper(),
    "another name for the label": text([["Ziffer", *HEADER[1:]], *ROWS]),
    "V1 names": text([[f"V{k + 1}" for k in range(785)], *ROWS]),
    "numbered columns": text([NUMBERS, *ROWS]),
    "label and numbered columns": text([["label", *NUMBERS[:-1]], *ROWS]),
    "label last": text(LAST),
    "label last, no header": text(LAST[1:]),
    "label last, numbered columns": text([NUMBERS, *LAST[1:]]),
    "columns sorted as text": text(zip(*sorted(zip(*TABLE, strict=True)), strict=True)),
    "pandas index": text(indexed(TABLE, "")),
    "pandas index, saved twice": text(indexed(indexed(TABLE, "Unnamed: 0"), "")),
    "pandas index, no header": text(indexed(TABLE, "")[1:]),
    "R row numbers": text([HEADER, *indexed(TABLE, "")[1:]]),
    "a column of remarks": text(
        [[*HEADER, "remark"], [*ROWS[0], '"odd, faint"'], *([*r, ""] for r in ROWS[1:])]
    ),
    "a remark of two lines": text(
        [["remark", *HEADER], ['"odd\n1,2"', *ROWS[0]], *(["", *r] for r in ROWS[1:])]
    ),
    "pixels in one cell": text([["label", "image"], *([row[0], " ".join(row[1:])] for row in ROWS)]),
    "pixels in one cell, no header": text([[" ".join(row[1:]), row[0]] for row in ROWS], ";"),
    "pixels in a list": text([["y", "x"], *([row[0], f'"[{", ".join(row[1:])}]"'] for row in ROWS)], ";"),
    "CRLF": text(TABLE, end="\r\n"),
    "CR": text(TABLE, end="\r"),
    "byte-order mark": "\ufeff" + text(TABLE),
    "byte-order mark, no header": "\ufeff" + text(ROWS),
    "Excel's Unicode text": text(TABLE, "\t", end="\r\n").encode("utf-16"),
    "UTF-16 with no mark": text(TABLE).encode("utf-16-be"),
    "semicolons": text(TABLE, ";"),
    "Excel's separator line": "sep=;\n" + text(TABLE, ";"),
    "tabs": text(TABLE, "\t"),
    "spaces": text(ROWS, " "),
    "comma and space": text(TABLE, ", "),
    "quotes": text([[f'"{cell}"' for cell in row] for row in TABLE]),
    "trailing separator": text(TABLE, end=",\n"),
    "empty first column": text([["", *row] for row in TABLE]),
    "empty first column, no header": text([["", *row] for row in ROWS]),
    "no last newline": text(TABLE).strip(),
    "title": "Digits, exported in 2024\n\n" + text(TABLE),
    "title padded by a spreadsheet": "Digits" + "," * 784 + "\n" + text(ROWS),
    "savetxt": "# " + text([HEADER, *([f"{int(cell):.18e}" for cell in row] for row in ROWS)]),
    "blank rows": text([[], HEADER, [""] * 785, *ROWS[:5], [" "], *ROWS[5:], []]),
    "two files joined": text([*TABLE[:9], HEADER, *TABLE[9:]]),
    "full-width digits": text([HEADER, *([chr(0xFF10 + int(row[0])), *row[1:]] for row in ROWS)]),
    "comments": text([["# digits"], *TABLE[:9], ["# more"], *TABLE[9:]]),
    "12.0": text([HEADER, *([f"{cell}.0" for cell in row] for row in ROWS)]),
    "0..1": text([HEADER, *pixels_as(lambda v: f"{v / 255:.4f}")]),
    "0..1, no header": text(pixels_as(lambda v: f"{v / 255:.4g}")),
    "decimal commas": text([HEADER, *pixels_as(lambda v: f"{v / 255:.4f}".replace(".", ","))], ";"),
}


def saved(folder, content, name="train.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_data_for_training_and_prediction(tmp_path, spelling):
    path = saved(tmp_path, SPELLINGS[spelling])
    dataset = load_dataset(path)
    np.testing.assert_array_equal(dataset.train.images, IMAGES)
    assert names_of(dataset) == [str(label) for label in LABELS]
    np.testing.assert_array_equal(read_inputs([path], (28, 28, 1)).images, IMAGES)


UNLABELLED = [row[1:] for row in TABLE]


@pytest.mark.parametrize(
    "rows",
    [UNLABELLED, UNLABELLED[1:], indexed(UNLABELLED, "id"), indexed(UNLABELLED, "")[1:], UNLABELLED[1:2]],
)
def test_pixels_without_labels_can_be_predicted(tmp_path, rows):
    images = read_inputs([saved(tmp_path, text(rows))], (28, 28, 1)).images
    np.testing.assert_array_equal(images, IMAGES[: 1 if len(rows) == 1 else None])


@pytest.mark.parametrize("rows", [UNLABELLED, UNLABELLED[1:], indexed(UNLABELLED, "id")])
def test_pixels_without_labels_cannot_be_trained_on(tmp_path, rows):
    with pytest.raises(UserError, match="no label column"):
        load_dataset(saved(tmp_path, text(rows)))


def test_gzip_and_a_kaggle_folder(tmp_path):
    path = saved(tmp_path, gzip.compress(text(TABLE).encode()), "TRAIN.CSV.GZ")
    saved(tmp_path, text(UNLABELLED), "test.csv")
    saved(tmp_path, "ImageId,Label\n1,0\n", "sample_submission.csv")
    (tmp_path / "notebooks").mkdir()  # a lone folder, but not one around the data
    assert load_dataset(tmp_path).fingerprint() == load_dataset(path).fingerprint()
    saved(tmp_path, text(TABLE[:4]), "test.csv")
    np.testing.assert_array_equal(load_dataset(tmp_path).test.images, IMAGES[:3])


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("planar", [True, False])
def test_colour_rows_with_text_labels(tmp_path, planar, header):
    images, labels = pictures(6, 8, 8)
    names = [("cat", "猫", "=1+1")[label] for label in labels]
    rows = table(images.transpose(0, 3, 1, 2) if planar else images, names)
    dataset = load_dataset(saved(tmp_path, text(rows[not header :])))
    np.testing.assert_array_equal(dataset.train.images, images)
    assert names_of(dataset) == names


def test_a_headerless_file_sorted_by_class(tmp_path):
    labels = np.repeat([0, 1], [300, 20])
    images = np.zeros((320, 4, 4, 1), np.uint8)
    images[:, 2, 2] = 200
    rows = [[*row[1:], row[0]] for row in table(images, labels)[1:]]
    np.testing.assert_array_equal(load_dataset(saved(tmp_path, text(rows))).train.labels, labels)


def test_a_label_that_could_be_at_either_end_is_refused(tmp_path):
    rows = [[*row[:-1], row[0]] for row in ROWS]
    with pytest.raises(UserError, match="first or last"):
        load_dataset(saved(tmp_path, text(rows)))


def test_images_that_are_not_square_need_their_size(tmp_path):
    path = saved(tmp_path, text(table(IMAGES[:, :20], LABELS)))
    with pytest.raises(UserError, match="--image_size HxW"):
        load_dataset(path)
    np.testing.assert_array_equal(load_dataset(path, image_size=(20, 28)).train.images, IMAGES[:, :20])


@pytest.mark.parametrize("line", [2, 3, 18])
@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        (301, ["300"], "is 300, outside 0..255"),
        (301, ["-1"], "is -1, outside"),
        (301, ["nan"], "is nan"),
        (301, ["1e99"], "outside"),
        (301, [""], "is empty"),
        (301, ["x"], "'x', not a number"),
        (785, [], "the row ends after 784"),
        (786, ["0"], "past the 785 columns"),
        (1, [""], "label is missing"),
        (1, ["#DIV/0!"], "label is missing"),
        (1, ["about 7"], "occurs once"),
        (1, ["2.5"], "neither a whole number"),
    ],
)
def test_a_bad_cell_is_named_by_line_and_column(tmp_path, monkeypatch, line, column, cells, message):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 785 * 8)
    rows = [list(row) for row in TABLE]
    rows[line - 1][column - 1 : column] = cells
    with pytest.raises(UserError, match=f"line {line}, column {column}\\b.*{message}"):
        load_dataset(saved(tmp_path, text(rows)))


def test_a_short_first_row_is_no_title(tmp_path):
    with pytest.raises(UserError, match="line 1, column 101"):
        load_dataset(saved(tmp_path, text([ROWS[0][:100], *ROWS[1:]])))


def test_a_stray_value_does_not_turn_scaled_pixels_black(tmp_path):
    rows = pixels_as(lambda v: f"{v / 255:.4f}")
    rows[3][9] = "200"
    with pytest.raises(UserError, match=r"line 5, column 10.*outside 0\.\.1;"):
        load_dataset(saved(tmp_path, text([HEADER, *rows])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (text([HEADER]), "no rows"),
        ("ImageId,Label\n1,0\n2,0\n", "pixel columns"),
        (("Ziffern für Übungen\n" + text(TABLE)).encode("cp1252"), "not UTF-8"),
        (gzip.compress(text(TABLE).encode())[:-30], "damaged"),
    ],
    ids=["empty", "header alone", "submission", "a code page", "cut gzip"],
)
def test_what_is_no_pixel_table_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_dataset(saved(tmp_path, content))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(UserError, match="limit of 1,000"):
        load_dataset(saved(tmp_path, text(TABLE)))


@pytest.mark.parametrize("header", [True, False])
def test_a_quoted_line_break_in_the_first_label(tmp_path, header):
    names = ["big\ncat", "dog"] * 10
    dataset = load_dataset(
        saved(tmp_path, text(table(IMAGES, [f'"{name}"' for name in names])[not header :]))
    )
    assert names_of(dataset) == names
    np.testing.assert_array_equal(dataset.train.images, IMAGES)


@pytest.mark.parametrize("packed", [True, False])
def test_a_split_column(tmp_path, packed):
    uses = ["Training", "PublicTest", "Training", "PrivateTest"] * 5
    labels = np.arange(20) // 10
    wide = text([use, *row] for use, row in zip(["split", *uses], table(IMAGES, labels), strict=True))
    dataset = load_dataset(saved(tmp_path, faces_table(IMAGES, labels, uses) if packed else wide))
    for split, rows in ((dataset.train, np.s_[::2]), (dataset.val, np.s_[1::4]), (dataset.test, np.s_[3::4])):
        np.testing.assert_array_equal(split.images, IMAGES[rows])
        np.testing.assert_array_equal(split.labels, labels[rows])


def test_the_label_column_can_be_named(tmp_path):
    path = saved(tmp_path, text([["odd", "value", *HEADER[1:]], *([str(int(r[0]) % 2), *r] for r in ROWS)]))
    with pytest.raises(UserError, match="'odd', 'value'.*--label_column"):
        load_dataset(path)
    np.testing.assert_array_equal(load_dataset(path, label_column="odd").train.labels, LABELS % 2)


def test_the_name_of_the_folder_that_is_given_makes_no_split(tmp_path):
    (folder := tmp_path / "dev").mkdir()
    saved(folder, text(TABLE)), saved(folder, text(TABLE[:5]), "other.csv")
    assert load_dataset(folder).val is None
