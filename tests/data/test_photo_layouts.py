"""Photos as people keep them. Photo k is all of grey level k: a cat if k is even, else a dog."""

import json
import random
import shutil

import numpy as np
import pytest
from data_samples import text, write_files

from cnn_raw.data import load_dataset, read_inputs
from cnn_raw.errors import UserError

PETS = ("cat", "dog")
ALL, TRAIN, HELD = range(12), range(8), range(8, 12)


def fill(pattern, k):
    split = "train" if k in TRAIN else "test"
    fields = {"pet": PETS[k % 2], "y": k % 2, "n": 1 - k % 2, "third": k % 3, "half": k // 2, "split": split}
    return pattern.format(k=k, held=k in HELD, again=k % 8, **fields)


def photos(pattern, numbers=ALL):
    return {fill(pattern, k): np.full((4, 4), k, np.uint8) for k in numbers}


def rows(header, pattern, numbers=ALL):
    return "".join(line + "\n" for line in [*filter(None, [header]), *(fill(pattern, k) for k in numbers)])


def contents(dataset):
    """split -> {photo: class}"""
    splits = {name: split for name in ("train", "val", "test") if (split := getattr(dataset, name))}
    assert all(len(set(split.hashes())) == len(split) for split in splits.values())
    return {
        name: {int(x.max()): dataset.class_names[y] for x, y in zip(split.images, split.labels, strict=True)}
        for name, split in splits.items()
    }


def expected(names=PETS, **splits):
    return {split: {k: names[k % 2] for k in numbers} for split, numbers in splits.items()}


WHOLE, NO_TEST = expected(train=ALL), expected(train=TRAIN)
WITH_TEST, WITH_VAL = expected(train=TRAIN, test=HELD), expected(train=TRAIN, val=HELD)
FLAT, CLASSES = photos("images/p{k}.png"), photos("{pet}/p{k}.png")
LABELS = rows("file,label", "p{k}.png,{pet}")
BLACK = np.zeros((4, 4), np.uint8)
LAYOUTS = {
    "a table beside a folder": (FLAT | {"labels.csv": LABELS}, WHOLE),
    "a table from PowerShell": (FLAT | {"labels.csv": LABELS.replace("\n", "\r\n").encode("utf-16")}, WHOLE),
    "a table among the photos": (photos("p{k}.png") | {"labels.csv": LABELS}, WHOLE),
    "a table in a folder of its own": (FLAT | {"annotations/pets.csv": LABELS}, WHOLE),
    "shards": (photos("part_{third}/p{k}.png") | {"meta.csv": rows("image_id,dx", "p{k},{pet}")}, WHOLE),
    "folders of sites": (photos("site{third}/p{k}.png") | {"labels.csv": LABELS}, WHOLE),
    "a table in each shard": (
        photos("a/p{k}.png", TRAIN)
        | photos("b/p{k}.png", HELD)
        | {f"{s}/t.csv": rows("file,label", "p{k}.png,{pet}", n) for s, n in (("a", TRAIN), ("b", HELD))},
        WHOLE,
    ),
    "a split column": (FLAT | {"t.csv": rows("set,image,class", "{split},p{k},{pet}")}, WITH_TEST),
    "is_valid": (FLAT | {"t.csv": rows("fname,labels,is_valid", "p{k}.png,{pet},{held}")}, WITH_VAL),
    "a table for each split": (
        FLAT | {"train.txt": rows("", "p{k}.png {pet}", TRAIN), "val.txt": rows("", "p{k}.png {pet}", HELD)},
        WITH_VAL,
    ),
    "a competition, whose splits each count from 0": (
        photos("{split}_images/{again}.png")
        | {"trainLabels.csv": rows("id,label", "{k},{pet}", TRAIN), "test.csv": rows("id", "{again}", HELD)}
        | {"sample_submission.csv": rows("id,label", "{again},cat", HELD)},
        NO_TEST,
    ),
    "numbers that lost their zeros": (
        photos("i/{k:05}.png") | {"t.csv": rows(",id,y", "{k},{k},{pet}")},
        WHOLE,
    ),
    "an id column beside the files": (
        photos("i/{k}.png")
        | {"t.csv": "id,file,label\n" + text([str(11 - k), f"{k}.png", PETS[k % 2]] for k in ALL)},
        WHOLE,
    ),
    "one-hot columns": (FLAT | {"truth.csv": rows("image,cat,dog,UNK", "p{k},{n}.0,{y}.0,0.0")}, WHOLE),
    "a label beside its number": (FLAT | {"t.csv": rows("file,label,label_id", "p{k},{pet},{y}")}, WHOLE),
    "measures beside the label": (
        FLAT | {"t.csv": rows("file,kg,breed,fold", "p{k},{third}.5,{pet},{third}")},
        WHOLE,
    ),
    "paths of another machine": (
        FLAT | {"t.csv": rows("path,label", "D:\\Pets\\images\\P{k}.JPG,{pet}")},
        WHOLE,
    ),
    "JSON lines in each split": (
        photos("{split}/{again}.png")
        | {
            f"{split}/metadata.jsonl": "\n".join(
                json.dumps({"file_name": f"{k % 8}.png", "label": PETS[k % 2]}) for k in n
            )
            for split, n in (("train", TRAIN), ("test", HELD))
        },
        WITH_TEST,
    ),
    "Tiny-ImageNet": (
        photos("train/{pet}/images/{pet}_{k}.png", TRAIN)
        | photos("val/images/val_{k}.png", HELD)
        | photos("test/images/test_{k}.png", [20])
        | {
            f"train/{p}/{p}_boxes.txt": rows("", "{pet}_{k}.png\t0\t{third}\t{half}\t9", TRAIN[y::2])
            for y, p in enumerate(PETS)
        }
        | {"val/val_annotations.txt": rows("", "val_{k}.png\t{pet}\t0\t{third}\t{half}\t9", HELD)}
        | {"wnids.txt": "cat\ndog\n", "words.txt": "cat\tcat, true cat\n"},
        WITH_VAL,
    ),
    "Food-101": (
        photos("food/images/{pet}/{half}.png")
        | {"food/meta/classes.txt": "cat\ndog\n"}
        | {
            "food/meta/train.txt": rows("", "{pet}/{half}", TRAIN),
            "food/meta/test.txt": rows("", "{pet}/{half}", HELD),
        },
        WITH_TEST,
    ),
    "class folders for training, and a table for the test": (
        photos("Train/{pet}/p{k}.png", TRAIN)
        | photos("Test/p{k}.png", HELD)
        | {"Test.csv": rows("Width,Kind,Path", "{third},{pet},Test/p{k}.png", HELD)},
        WITH_TEST,
    ),
    "a table that repeats the folders": (
        CLASSES | {"t.csv": rows("file,label", "p{k}.png,{y}", range(14))},
        WHOLE,
    ),
    "a list of classes": (photos("{pet}/{k}.png") | {"classes.csv": "id,label\n0,cat\n1,dog\n"}, WHOLE),
    "a read-me": (
        CLASSES | {"README.txt": "Pets, caf\xe9".encode("latin1"), "notes.txt": "See p1.png\n"},
        WHOLE,
    ),
    "cat.0.png": (photos("train/{pet}.{k}.png", TRAIN) | photos("test1/{k}.png", HELD), NO_TEST),
    "cat0.png": (photos("{split}/{pet}{k}.png"), WITH_TEST),
    "cat (0).png": (photos("pets/{pet} ({k}).png"), WHOLE),
    "0_7.png": (photos("{y}_{k}.png"), expected("01", train=ALL)),
    "Oxford's pets": (
        photos("images/big_{pet}_{k}.png") | photos("annotations/trimaps/big_{pet}_{k}.png"),
        expected(("big_cat", "big_dog"), train=ALL),
    ),
    "Oxford's pets, with their lists": (
        photos("images/{pet}_{k}.png")
        | {"annotations/list.txt": rows("#Image CLASS-ID SPECIES\n#ID: 1:2 ids", "{pet}_{k} {y} {third}")}
        | {"annotations/test.txt": rows("", "{pet}_{k} {y} {third}", HELD), "images/cat_0.mat": "notes"},
        WITH_TEST,
    ),
    "a stray array": (photos("{pet}_{k}.png") | {"cat_0.mat": "notes"}, WHOLE),
    "a log of training": (
        photos("{pet}/{k}.png") | {"train_log.csv": rows("epoch,loss", "{k},0.5", TRAIN)},
        WHOLE,
    ),
    "two copies of the shards": (
        photos("a_{third}/p{k}.png") | photos("b_{third}/p{k}.png") | {"t.csv": LABELS},
        WHOLE,
    ),
    "classes named as labels are": (
        photos("label_{y}/{half}.png"),
        expected(("label_0", "label_1"), train=ALL),
    ),
    "splits inside the classes": (photos("{pet}/{split}/p{k}.png"), WITH_TEST),
    "masks inside the classes": (
        photos("{pet}/images/p{k}.png") | dict.fromkeys(photos("{pet}/masks/p{k}.png"), BLACK),
        WHOLE,
    ),
    "masks beside the photos": (CLASSES | dict.fromkeys(photos("{pet}/p{k}_mask.png"), BLACK), WHOLE),
    "a class named mask": (
        photos("mask/{half}.png", ALL[::2]) | photos("no_mask/{half}.png", ALL[1::2]),
        expected(("mask", "no_mask"), train=ALL),
    ),
    "unpacked into itself": (CLASSES | photos("pets/{pet}/p{k}.png"), WHOLE),
    "splits unpacked into themselves": (
        photos("{split}/{pet}/{k}.png") | photos("x/{split}/{pet}/{k}.png"),
        WITH_TEST,
    ),
    "a folder of images in each split": (photos("{split}/images/{pet}/p{k}.png"), WITH_TEST),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_rightly(tmp_path, layout):
    files, right = LAYOUTS[layout]
    dataset = load_dataset(write_files(tmp_path, files))
    assert contents(dataset) == right
    again = load_dataset(tmp_path, like=(dataset.shape, dataset.class_names))
    assert again.fingerprint() == dataset.fingerprint()


TWO = rows("image,breed,coat", "p{k},{pet},{third}")
DOUBTS = {
    "folds": (
        photos("fold_{third}/{pet}/p{k}.png"),
        "'fold_0'.*--layout class.*'cat'.*--layout any/class",
        {"layout": "any/class"},
        WHOLE,
    ),
    "sites with splits": (
        photos("s{third}/{split}/{pet}/p{k}.png"),
        "--layout any/any/class",
        {"layout": "any/any/class"},
        WITH_TEST,
    ),
    "poses": (
        photos("{pet}/pose{third}/p{k}.png"),
        "'cat'.*--layout class.*'pose0'",
        {"layout": "class"},
        WHOLE,
    ),
    "masks of other names": (
        photos("{pet}/images/p{k}.png") | dict.fromkeys(photos("{pet}/masks/m{k}.png"), BLACK),
        "class/images",
        {"layout": "class/images"},
        WHOLE,
    ),
    "shards with no table": (
        photos("part_{y}/p{k}.png"),
        "--layout class.*CSV",
        {"layout": "class"},
        expected(("part_0", "part_1"), train=ALL),
    ),
    "two versions": (
        photos("{pet}/p{k}.png", TRAIN) | photos("v2/{pet}/p{k}.png", HELD),
        "'v2'.*remove one",
        None,
        None,
    ),
    "several columns": (
        FLAT | {"t.csv": TWO},
        "'breed', 'coat'.*--label_column",
        {"label_column": "Breed"},
        WHOLE,
    ),
    "several columns, no header": (
        FLAT | {"t.csv": rows("", "p{k},{pet},{third}")},
        "'2', '3'",
        {"label_column": "2"},
        WHOLE,
    ),
    "a table against the folders": (
        CLASSES | {"t.csv": LABELS.replace("p0.png,cat", "p0.png,dog")},
        "--layout class.*--label_column label",
        {"layout": "class"},
        WHOLE,
    ),
    "folders against a table": (
        photos("site{third}/p{k}.png") | {"t.csv": rows("file,breed", "p{k},{pet}")},
        "--label_column breed",
        {"label_column": "breed"},
        WHOLE,
    ),
    "cameras' names": (
        photos("IMG_{k}.png", TRAIN) | photos("DSC_{k}.png", HELD),
        "--layout names",
        None,
        None,
    ),
    "two tables": (
        FLAT | {"a.csv": LABELS, "b.csv": LABELS.replace("3.png,dog", "3.png,cat")},
        "'p3.png'.*a.csv, line 5.*b.csv",
        None,
        None,
    ),
    "a missing file": (
        FLAT | {"t.csv": rows("file,label", "p{k}.png,{pet}", [40, *ALL])},
        r"'p40.png' \(line 2\).*--skip_bad",
        {"skip_bad": True},
        WHOLE,
    ),
    "a missing id": (
        FLAT | {"t.csv": rows("", "p{k},{pet}", [40, *ALL])},
        r"'p40' \(line 1\)",
        {"skip_bad": True},
        WHOLE,
    ),
    "a file listed twice": (FLAT | {"t.csv": LABELS + "p3,dog\n"}, "line 14: 'p3' is on line 5", None, None),
    "a file in two splits": (
        CLASSES | {"train.txt": rows("", "p{k}"), "test.txt": "p3\n"},
        "'p3' is 'test'.*'train'",
        None,
        None,
    ),
    "a name of two files": (
        photos("part{y}/p{half}.png") | {"t.csv": rows("file,label", "p{k},{pet}", range(6))},
        "line 2.*write its folder",
        None,
        None,
    ),
    "a missing label": (
        FLAT | {"t.csv": LABELS.replace("3.png,dog", "3.png,")},
        "line 5: the label is missing",
        None,
        None,
    ),
    "a slip": (
        FLAT | {"t.csv": LABELS.replace("3.png,dog", "3.png,dog.")},
        "line 5.*'dog.' occurs once",
        None,
        None,
    ),
    "an unquoted comma": (
        FLAT | {"t.csv": LABELS.replace("3.png,dog", "3.png,dog, big")},
        "line 5.*quotes",
        None,
        None,
    ),
    "an unknown split": (
        FLAT | {"t.csv": rows("file,label,split", "p{k},{pet},{y}")},
        "line 2: '0' is no split",
        None,
        None,
    ),
    "a code page, in which a byte could be one of several letters": (
        photos("s{third}/p{k}.png") | {"t.csv": LABELS.replace("dog", "bär").encode("cp1252")},
        "t.csv is not UTF-8",
        None,
        None,
    ),
    "a set for segmentation": (
        FLAT | photos("labels/m{k}.png"),
        "'images', 'labels' could be classes",
        None,
        None,
    ),
    "masks beside the classes": (CLASSES | photos("masks/m{k}.png"), "'masks' could be a class", None, None),
    "a split of another name": (
        FLAT | {"t.csv": rows("file,label,use", "p{k},{pet},{split}").replace("test", "holdout")},
        "'holdout' is no split",
        None,
        None,
    ),
    "no labels at all": (FLAT | photos("masks/p{k}.png"), "no class folders.*CSV", None, None),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_is_refused_with_the_way_to_settle_it(tmp_path, doubt):
    files, message, settings, right = DOUBTS[doubt]
    with pytest.raises(UserError, match=message):
        load_dataset(write_files(tmp_path, files))
    if settings:
        assert contents(load_dataset(tmp_path, **settings)) == right


@pytest.mark.parametrize("doubt", ["folds", "poses", "several columns", "folders against a table"])
def test_a_runs_classes_settle_a_doubt(tmp_path, doubt):
    assert contents(load_dataset(write_files(tmp_path, DOUBTS[doubt][0]), like=((4, 4, 1), PETS))) == WHOLE


@pytest.mark.parametrize("settings", [{"label_column": "kind"}, {"layout": "classes"}])
def test_a_setting_that_fits_nothing_is_refused(tmp_path, settings):
    with pytest.raises(UserError, match="'breed', 'coat'|any/class"):
        load_dataset(write_files(tmp_path, FLAT | {"t.csv": TWO}), **settings)


@pytest.mark.parametrize("seed", range(40))
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, seed):
    rng, names = random.Random(seed), ("cat,\n猫", 'a "dog"; big')
    file = rng.choice(["p{k}.png", "p{k}", "images/p{k}.png", ".\\images\\p{k}.PNG", "/old/images/p{k}.jpg"])
    table = [[fill(file, k), names[k % 2], fill("{split}", k)] for k in rng.sample(ALL, 12)]
    table = [["File Name", "LABEL ", "split"]] * rng.randint(0, 1) + table
    order, always = rng.sample(range(3), 3), rng.random() < 0.5
    table = [
        ['"' + row[c].replace('"', '""') + '"' if always or c == 1 else row[c] for c in order]
        for row in table
    ]
    separator = rng.choice([",", ";", "\t", "|", ", "])
    saved = text(table, separator, rng.choice(["", separator]) + "\n")
    saved = (
        rng.choice(["", "\ufeff", "Pets of 2024\n\n", "sep=;\n"])
        + saved
        + rng.choice(["", separator * 2 + "\n"])
    )
    write_files(tmp_path, FLAT | {"t.csv": saved.replace("\n", rng.choice(["\n", "\r\n", "\r"]))})
    assert contents(load_dataset(rng.choice([tmp_path, tmp_path / "t.csv"]))) == expected(
        names, train=TRAIN, test=HELD
    )


@pytest.mark.parametrize(
    ("table", "file"),
    [
        ("t.csv", "p{k}"),
        ("meta/t.csv", "p{k}"),
        ("x/t.csv", "../images/p{k}.png"),
        ("x/y/t.csv", "ROOT/images/p{k}.png"),
    ],
)
def test_a_table_given_itself_chooses_the_photos_and_follows_their_changes(tmp_path, table, file):
    listed = rows("file,label", file + ",{pet}", TRAIN).replace("ROOT", str(tmp_path))
    write_files(tmp_path, FLAT | {table: listed, "other.csv": LABELS.replace("cat", "ant")})
    assert contents(load_dataset(tmp_path / table)) == NO_TEST
    write_files(tmp_path, {"images/p0.png": BLACK + 99})
    assert contents(load_dataset(tmp_path / table))["train"][99] == "cat"


def test_a_table_without_its_photos_is_no_table_of_pixels(tmp_path):
    write_files(tmp_path, {"t.csv": rows("file,label,x0,y0,x1,y1", "p{k}.png,{pet},0,0,9,9")})
    with pytest.raises(UserError, match="names images such as 'p0.png'"):
        load_dataset(tmp_path / "t.csv")


def test_a_table_of_photos_to_predict_keeps_its_order_and_ids(tmp_path):
    write_files(tmp_path, FLAT | {"test.csv": rows("image_id", "p{k}", [5, 2, 9])})
    inputs = read_inputs([tmp_path / "test.csv"], (4, 4, 1))
    assert (inputs.images[:, 0, 0, 0].tolist(), inputs.ids) == ([5, 2, 9], ("image_id", ["p5", "p2", "p9"]))


def test_an_archive_of_a_table_and_photos(tmp_path):
    write_files(tmp_path / "in" / "pets", FLAT | {"labels.csv": LABELS})
    assert contents(load_dataset(shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "in"))) == WHOLE
