"""The inputs that networks get from the columns of a table."""

import random
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest
from samples import NEGATIVE_WORDS, POSITIVE_WORDS, drop_columns, generate_reviews, write_csv
from scipy import sparse
from table_robustness import generate_split

import foreknow as fk
from foreknow.data.examples import Example
from foreknow.nn.features.parsing import FeatureColumn, extract_date_part
from foreknow.nn.features.schema import infer_features
from foreknow.nn.features.target_encoding import fit_target_encoding


def create_column(cells):
    return FeatureColumn("x", [Example({"x": cell}, f"row {number}") for number, cell in enumerate(cells, 1)])


def train_briefly(rows, **options):
    return fk.train("classify", rows, **{"holdout": 0, "epochs": 12} | options)


@pytest.mark.parametrize(
    "case",
    [
        *("addresses", "noise", "outliers:1", "outliers:20", "heavy_tail", "amounts", "units", "missing"),
        *("date:threshold", "date:weekday", "date:month", "postal_codes", "lists"),
    ],
)
def test_untidy_columns_cost_no_accuracy(case):
    train, test = generate_split(case, 400, seed=1, test_row_count=400)
    assert train_briefly(train, batch_size=100, epochs=15).evaluate(test)["accuracy"] >= 0.98


def test_hundreds_of_categories_determine_the_label_after_reloading(tmp_path):
    train, test = generate_split("categories:2", 4800, seed=0, test_row_count=500)
    model = train_briefly(train, epochs=1, out=tmp_path / "model")
    assert model.evaluate(test)["accuracy"] >= 0.99
    assert fk.load(tmp_path / "model").predict(test[:9]) == model.predict(test[:9])


def test_a_target_encoding_does_not_reveal_the_label_of_the_encoded_row():
    rng = np.random.default_rng(0)
    targets = rng.choice([-1.0, 1.0], size=(600, 1))
    terms = sparse.csr_array(np.eye(300).repeat(2, axis=0))
    coefficients, scores = fit_target_encoding(terms, targets, rng)
    assert np.corrcoef((terms @ coefficients).T, targets.T)[0, 1] > 0.6
    assert abs(np.corrcoef(scores.T, targets.T)[0, 1]) < 0.2


def test_date_parts_agree_with_the_standard_library():
    rng = random.Random(0)
    moments = [datetime(1950, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.randrange(3 * 10**9)) for _ in range(200)]
    seconds = np.array([moment.timestamp() for moment in moments])
    parts = [extract_date_part(seconds, part).argmax(axis=1) for part in ("weekday", "month", "hour")]
    parts += [extract_date_part(seconds, part)[:, 0] for part in ("day_of_month", "day_of_year")]
    expected = [[m.weekday(), m.month - 1, m.hour, m.day - 1, m.timetuple().tm_yday - 1] for m in moments]
    assert np.transpose(parts).tolist() == expected


def test_the_date_format_of_training_is_stored(tmp_path):
    train, _ = generate_split("date:month", 300, seed=0, test_row_count=0)
    train_briefly(train, epochs=4, out=tmp_path / "model")
    model = fk.load(tmp_path / "model")
    rows = [train[0] | {"joined": cell} for cell in ("02/06/2022", "06/02/2022", date(2022, 6, 2), "13/13/2022")]
    assert model.predict(write_csv(tmp_path / "new.csv", rows[:1]))[0]["prediction"] == "True"
    results = model.predict(rows[1:3])
    assert [result["prediction"] for result in results] == ["False", "True"]
    with pytest.raises(fk.ForeknowError, match="row 4: 'joined' is a column of dates.*13/13/2022"):
        model.predict(rows)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*(f"2024-01-{day:02}" for day in range(1, 29)), "soon"], "row 29: 'soon'"),
        ([f"0{month}/0{day}/2024" for month in (1, 2) for day in (3, 4)], "`date_order`"),
        ([*range(30), "many"], "row 31: 'x' is a column of numbers, but holds 'many'"),
    ],
)
def test_a_cell_that_does_not_fit_its_column_is_an_error(cells, message):
    with pytest.raises(fk.ForeknowError, match=message):
        infer_features(create_column(cells))
    assert infer_features(create_column(cells), strict=False)[0].categories is not None


def test_mostly_blank_and_partly_numeric_columns_are_categories():
    assert infer_features(create_column(["gold", "gold", *[""] * 30]))[0].categories == ["", "gold"]
    assert infer_features(create_column([1, 2, 3] * 9 + ["4+"] * 2))[0].categories == ["1", "2", "3", "4+"]


def test_any_column_gives_finite_inputs():
    rng = random.Random(0)
    pool = [None, "", "NA", 0, 1, -2.5, 1e300, float("inf"), True, "$3.50", "7%", "a b c d", "東京", "x|y", "A-1"]
    pool += [[1, 2], [3, None], "[4, 5]", [], ["a"], {"k": 1}, date(2020, 2, 29), 20231231, "9" * 400, "["]
    for _ in range(100):
        column = create_column(rng.choices(rng.sample(pool, rng.randint(1, 3)), k=rng.randint(1, 30)))
        for feature in infer_features(column, strict=False):
            inputs = feature.encode_dense(column)
            assert inputs.shape == (len(column.cells), feature.width), column.cells
            assert np.abs(inputs).max(initial=0) <= 5, column.cells


def test_prediction_needs_only_the_columns_that_matter():
    train, test = generate_split("identifiers", 100, seed=0, test_row_count=5)
    model = train_briefly(train, epochs=1)
    assert len(model.predict(drop_columns(test, "reference"))) == 5
    with pytest.raises(fk.ForeknowError, match="lacks the column 'income'"):
        model.predict(drop_columns(test, "income"))


def generate_priced_reviews(count, seed):
    rng = random.Random(seed)
    rows = [{"word": rng.choice(POSITIVE_WORDS + NEGATIVE_WORDS), "price": rng.uniform(0, 100)} for _ in range(count)]
    return [
        {
            "text": f"the film is {row['word']}",
            "price": row["price"],
            "label": "buy" if row["word"] in POSITIVE_WORDS and row["price"] < 60 else "skip",
        }
        for row in rows
    ]


def test_a_label_depends_on_a_text_and_a_number(encoder, tmp_path):
    rules = '1: text like "{a} but {b}" -> label = label(b)'
    rows = [*generate_priced_reviews(300, 0), {"text": "good but bad", "price": 1, "label": "skip"}]
    train_briefly(rows, encoder=encoder, rules=rules, batch_size=32, out=tmp_path / "model")
    model = fk.load(tmp_path / "model")
    assert model.evaluate(generate_priced_reviews(300, 1))["accuracy"] >= 0.97
    with pytest.warns(fk.ForeknowWarning, match="lacks price, so the network predicts from text alone"):
        results = model.predict(["the film is bad", "the film is good"])
    assert results == model.predict([{"text": f"the film is {word}", "price": ""} for word in ("bad", "good")])
    assert results[0]["prediction"] == "skip"


@pytest.mark.filterwarnings("error::foreknow.ForeknowWarning")
def test_text_predicts_without_a_side_column_that_is_noise(encoder):
    rows = [
        row | {"reference": f"T-{index}", "sent": f"0{1 + index % 9}/01/2024"}
        for index, row in enumerate(generate_reviews(60))
    ]
    model = train_briefly(rows, encoder=encoder)
    assert model.evaluate(generate_reviews(40, seed=1))["accuracy"] == 1


@pytest.mark.parametrize("case", ["categories:2", "amounts", "outliers:1", "date:weekday"])
def test_nodes_share_the_features(case, tmp_path):
    train, test = generate_split(case, 300, seed=0, test_row_count=100)
    rows = [{"node": f"n{index}"} | row for index, row in enumerate(train + test)]
    edges = [(f"n{index}", f"n{index + 1}") for index in range(len(rows) - 1)]
    options = {"facts": edges, "features": drop_columns(rows, "label"), "method": "mlp", "epochs": 60}
    fk.train("nodes", rows[:300], out=tmp_path / "model", **options)
    assert fk.load(tmp_path / "model").evaluate(rows[300:])["accuracy"] >= 0.93
