import csv
import datetime
import io
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from command import COMMAND, DATA, PARCELS, refusal, results, run

ASKED = (
    "Distance km;note;service;weight_kg;length_cm\n3,5;x;standard;1,5;20\n900;y;Express;28;110\n"
)


def write(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def train(path, target, *flags):
    return run("table", "train", path, "--target", target, "--save", "model", *flags)


def answers(command, path, *flags, model="model"):
    return list(csv.DictReader(io.StringIO(run("table", command, model, path, *flags).stdout)))


def numbers(rows, column):
    return np.array([float(row[column]) for row in rows])


@pytest.fixture(autouse=True)
def asked(in_an_empty_folder):
    Path("asked").write_text(ASKED)


def test_classes():
    printed = train(PARCELS, "vehicle", "--ignore", "price").stdout
    assert "3 classes" in printed and "baseline" in printed and "recall" in printed
    rows = answers("predict", "asked")
    assert list(rows[0])[2:] == [f"probability of {own}" for own in ("bike", "truck", "van")]
    assert [row["predicted vehicle"] for row in rows] == ["bike", "truck"]
    assert float(rows[0]["probability of bike"]) > 0.9
    assert float(answers("explain", "asked", "--method", "epsilon")[1]["weight_kg"]) > 1
    first, _ = results("table", "predict", "model", "asked")
    assert first["prediction"] == "bike"
    assert sum(first["probabilities"].values()) == pytest.approx(1)


def test_numbers():
    flags = "--target", "price", "--ignore", "vehicle", "--save", "model"
    assert results("table", "train", PARCELS, *flags)[0]["score"] > 0.9
    # By the formula of data/tables they cost 5.0 and 58.2, and the length adds nothing.
    assert numbers(answers("predict", "asked"), "predicted price") == pytest.approx(
        [5, 58.2], abs=5
    )
    far = answers("explain", "asked")[1]
    assert abs(float(far["length_cm"])) < 2 < float(far["service"]) < 10 < float(far["distance_km"])


def test_a_checkpoint_of_release_1_predicts_as_it_did():
    rows = answers("predict", "asked", model=DATA / "format-1" / "table" / "price.safetensors")
    assert numbers(rows, "predicted price") == pytest.approx([6.7005, 54.7005], abs=5e-4)


def test_another_form_of_a_table_gives_the_same_checkpoint():
    train(PARCELS, "vehicle", "--ignore", "price")
    expected = Path("model").read_bytes()
    text = PARCELS.read_text().replace(",", " ; ").replace(".", ",")
    Path("german").write_text(f"Parcels of May\n\n{text};;;\n".replace("\n", ";\r\n"))
    train("german", "Vehicle", "--ignore", "price", "--threads", "1")
    assert Path("model").read_bytes() == expected


def test_labels_stay_text_in_a_spreadsheet():
    labels = ["=1+1", '"a, ""b"""', "007", "-5", "x;=2"]
    write("table", "@n,label,constant", [(n, own, "x") for n, own in enumerate(labels)] * 20)
    assert '"constant" never changes' in train("table", "label", "--task", "classify").stderr
    lines = run("table", "explain", "model", "table", "--bom").stdout.splitlines()
    assert lines[0] == "\ufeffrow,predicted label,'@n"
    shown = [line.split(",", 1)[1].rsplit(",", 1)[0] for line in lines[1:6]]
    assert shown == ["'=1+1", '"a, ""b"""', "'007", "-5", '"x;=2"']


def test_a_rare_class_is_weighted_and_scored_beside_the_baseline():
    rng = np.random.default_rng(0)
    is_rare = rng.random(3000) < 0.05
    x = rng.normal(size=3000) + 1.2 * is_rare
    write("table", "x,y", zip(x, np.where(is_rare, "yes", "no"), strict=True))
    flags = "table", "train", "table", "--target", "y", "--save", "model"
    (plain,), (weighted,) = results(*flags, "--no-balance"), results(*flags)
    assert plain["baseline"] == weighted["baseline"] == pytest.approx(1 - is_rare.mean(), abs=0.005)
    assert plain["by_class"][1]["recall"] < 0.2 and plain["score"] > 0.93
    assert min(own["recall"] for own in weighted["by_class"]) > 0.55


@pytest.mark.parametrize(
    ("name", "step"), [("PassengerId", 1), ("n", 1), ("customer_id", 977), ("Order No.", 13)]
)
def test_an_id_is_not_learned(name, step):
    noise = np.random.default_rng(0).normal(size=400)
    write("table", f"{name},x,y", [(5 + step * i, noise[i], "ab"[i // 200]) for i in range(400)])
    flags = "table", "train", "table", "--target", "y", "--save", "model"
    assert "looks like an id" in run(*flags).stderr
    assert results(*flags)[0]["score"] < 0.7
    assert results(*flags, "--keep", name)[0]["score"] > 0.9


def test_a_measure_in_whole_numbers_is_no_id():
    prices = np.random.default_rng(0).choice(100_000, 200, replace=False)
    write("table", "paid,x,y", [(own, own % 2, "ab"[int(own > 50_000)]) for own in prices])
    assert "2 columns to learn from" in train("table", "y").stdout


def test_an_unseen_label_counts_as_the_average_one():
    train(PARCELS, "price", "--ignore", "vehicle")
    services = "standard", "overnight", "express"
    write("new", "weight_kg,length_cm,distance_km,service", [(9, 50, 400, own) for own in services])
    done = run("table", "predict", "model", "new")
    assert '1 cells of "service" have labels that training never saw' in done.stderr
    low, unseen, high = numbers(answers("predict", "new"), "predicted price")
    assert low < unseen < high
    assert numbers(answers("explain", "new"), "service")[1] == 0


@pytest.mark.parametrize("choice", ["refuse", "drop", "mean"])
def test_the_checkpoint_remembers_what_to_do_about_missing_values(choice):
    train(PARCELS, "price", "--ignore", "vehicle", "--missing", choice, "--epochs", "3")
    write("gaps", "weight_kg,length_cm,distance_km,service", [(1, "", 3, "express")])
    flags = ["--missing", "refuse"]
    if choice == "refuse":
        flags = []
    else:
        assert len(answers("predict", "gaps")) == 1
    message = refusal("table", "predict", "model", "gaps", *flags)
    assert 'line 2, column 2 ("length_cm")' in message and "--missing" in message


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
def test_dates_give_the_trend_and_the_weekday(form):
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(i) for i in range(700)]
    sales = [i / 100 + 10 * (day.weekday() == 5) for i, day in enumerate(days)]
    write("table", "day,sales", zip((day.strftime(form) for day in days), sales, strict=True))
    train("table", "sales", "--epochs", "60")
    # A Friday and a Saturday. Neither shows whether the day comes first, but the checkpoint does.
    write("new", "day,x", [(days[i].strftime(form), 1) for i in (429, 430)])
    found = numbers(answers("predict", "new"), "predicted sales")
    assert found == pytest.approx([4.29, 14.3], abs=1)


def test_dates_with_two_readings_are_not_guessed():
    write("table", "day,y", [(f"0{1 + i % 9}/0{1 + i % 7}/2024", i % 2) for i in range(70)])
    flags = "table", "train", "table", "--target", "y", "--save", "model"
    assert "--dates day-first" in refusal(*flags)
    run(*flags, "--dates", "month-first", "--epochs", "1")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "y", "--save", "model"], "2 rows are too few"),
        (["--target", "y", "--save", "./few"], "would overwrite an input"),
        (["--target", "y", "--save", "none/model"], "there is no folder none"),
        (["--target", "z", "--save", "model"], 'no column "z"'),
        (["--target", "y", "--save", "model", "--keep", "z"], 'no column "z"'),
    ],
)
def test_refusals(flags, cause):
    write("few", "x,y", [(1, "a"), (2, "b")])
    assert cause in refusal("table", "train", "few", *flags)


def test_ctrl_c_saves_the_best_model_beside_an_older_one():
    x = np.random.default_rng(0).normal(size=200_000).round(3)
    write("table", "x,y", zip(x, (x > 1.5).astype(int), strict=True))
    train(PARCELS, "price", "--epochs", "1")
    older = Path("model").read_bytes()
    line = [COMMAND, "table", "train", "table", "--target", "y", "--save", "model"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child:
        assert "rare classes" in child.stderr.readline()
        child.send_signal(signal.SIGINT)
        assert "model.interrupted.safetensors" in child.stderr.read()
    assert child.returncode == 130 and Path("model").read_bytes() == older
    write("new", "x,z", [(3, 0)])
    assert len(answers("predict", "new", model="model.interrupted.safetensors")) == 1


def test_training_replaces_only_its_own_checkpoints():
    flags = "table", "train", PARCELS, "--target", "price", "--epochs", "1", "--save"
    run("convert", DATA / "llama", "llama.safetensors")
    for name in ("asked", "llama.safetensors"):
        assert "choose another name" in refusal(*flags, name)
    Path("model").touch()
    run(*flags, "model")
    first = Path("model").read_bytes()
    run(*flags, "model", "--seed", "1")
    assert Path("model").read_bytes() != first


def test_a_year_that_counts_the_rows_is_no_id():
    write("table", "Year,x,y", [(1950 + i, i % 3, 2.5 * i) for i in range(70)])
    flags = "--target", "y", "--save", "model"
    assert results("table", "train", "table", *flags)[0]["score"] > 0.8
