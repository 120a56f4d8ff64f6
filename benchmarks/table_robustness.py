"""Accuracy and CPU time of `classify` on generated tables with untidy columns, and on scikit-learn's clean tables.

Usage: table_robustness.py ROW_COUNT SEED_COUNT [CASE ...]. With no case, all run. The cases with text use the default
encoder.
"""

import random
import statistics
import sys
from datetime import datetime, timedelta

from common import measure_cpu_time, print_table_row

import foreknow as fk

TEST_ROW_COUNT = 2000
CLEAN_TABLES = ("iris", "wine", "breast_cancer", "digits")
STREETS = [f"{name} {kind}" for name in ("Oak", "Elm", "Mill", "High", "Lake", "Park") for kind in ("Road", "Street")]
TOWNS = ["Ashby", "Brent", "Corby", "Derby", "Epsom", "Frome"]
PRAISE = ["works perfectly", "is excellent", "was a joy to use", "exceeded my hopes"]
COMPLAINTS = ["broke at once", "is terrible", "was a waste of money", "never worked"]


def generate_address(rng):
    return f"{rng.randint(1, 999)} {rng.choice(STREETS)}, {rng.choice(TOWNS)} {rng.randint(10_000, 99_999)}"


def generate_date(rng):
    return datetime(2021, 1, 1) + timedelta(days=rng.randrange(1095))


def get_category_label(category, class_count=2):
    return random.Random(category).randrange(class_count)


def generate_review(rng, is_positive):
    subject = rng.choice(["the kettle", "this lamp", "my new phone", "the blue chair", "that printer"])
    return f"{subject} from order {rng.randint(1, 9999)} {rng.choice(PRAISE if is_positive else COMPLAINTS)}"


def generate_row(case, rng, row_count):
    """Return one row. Unless the case says otherwise, the label is `income > 50`."""
    income = round(rng.uniform(0, 100), 2)
    values = {"income": income, "age": rng.randint(18, 80), "town": rng.choice(TOWNS)}
    label = income > 50
    match case.split(":"):
        case ["addresses"]:
            values["address"] = generate_address(rng)
        case ["identifiers"]:
            values |= {"reference": f"ORD-{rng.getrandbits(32):08x}", "serial": rng.getrandbits(30)}
        case ["noise"]:
            values |= {f"noise{index}": rng.gauss(0, 1) for index in range(20)}
            values |= {"created": str(generate_date(rng)), "agent": f"agent {rng.randrange(100)}"}
        case ["outliers", percent] if label and rng.random() < int(percent) / 50:
            values["income"] = rng.choice([999_999_999, 10 ** rng.uniform(3, 12)])
        case ["heavy_tail"]:
            values["income"] = rng.lognormvariate(0, 3)
            label = values["income"] > 0.2
        case ["amounts"]:
            values["income"] = f"${income * 25:,.2f}"
        case ["units"]:
            values["income"] = f"{income} kg"
        case ["missing"] if rng.random() < 0.2:
            values["income"] = ""
            label = True
        case ["date", part]:
            date = generate_date(rng)
            values["joined"] = f"{date:%d/%m/%Y}"
            labels = {"threshold": date > datetime(2022, 5, 17), "weekday": date.weekday() > 4}
            label = (labels | {"month": date.month in (1, 6, 7, 11)})[part]
        case ["categories", class_count]:
            category = rng.randrange(row_count // 6)
            values["product"] = f"P{category}"
            label = get_category_label(category, int(class_count))
        case ["postal_codes"]:
            category = rng.randrange(row_count // 8)
            values["postal_code"] = 10_000 + 37 * category
            label = get_category_label(category)
        case ["lists"]:
            values["tags"] = [f"tag {index}" for index in rng.sample(range(12), rng.randint(0, 6))]
            label = "tag 3" in values["tags"]
        case ["interaction"]:
            label = label != (values["town"] in TOWNS[:3])
        case ["text", relation]:
            is_positive = rng.random() < 0.5
            values["text"] = generate_review(rng, is_positive)
            labels = {"and": label and is_positive, "xor": label != is_positive, "only": is_positive, "noise": label}
            label = labels[relation]
    return values | {"label": str(label)}


CASES = (
    *("clean", "addresses", "identifiers", "noise", "outliers:1", "outliers:20", "heavy_tail", "amounts", "units"),
    *("missing", "date:threshold", "date:weekday", "date:month", "categories:2", "categories:50", "postal_codes"),
    *("lists", "interaction", "text:and", "text:xor", "text:only", "text:noise"),
)


def generate_split(case, row_count, seed, test_row_count=TEST_ROW_COUNT):
    """Return training and test rows. A clean table is split at random, with at most half of it for training."""
    rng = random.Random(seed)
    if case not in CLEAN_TABLES:
        rows = [generate_row(case, rng, row_count) for _ in range(row_count + test_row_count)]
        return rows[:row_count], rows[row_count:]
    from sklearn import datasets

    inputs, labels = getattr(datasets, f"load_{case}")(return_X_y=True)
    rows = [{f"x{i}": x for i, x in enumerate(xs)} | {"label": str(y)} for xs, y in zip(inputs.tolist(), labels)]
    rng.shuffle(rows)
    row_count = min(row_count, len(rows) // 2)
    return rows[:row_count], rows[row_count:]


def main(row_count, seed_count, *cases):
    fk.train("classify", generate_split("clean", 50, 0)[0], epochs=1)  # Excludes imports from the times.
    print_table_row("Case", "Training rows", "Mean accuracy", "Lowest accuracy", "CPU seconds")
    for case in cases or (*CASES, *CLEAN_TABLES):
        accuracies = []
        times = []
        for seed in range(int(seed_count)):
            train, test = generate_split(case, int(row_count), seed)
            model, seconds = measure_cpu_time(lambda: fk.train("classify", train, seed=seed))
            accuracies.append(model.evaluate(test)["accuracy"])
            times.append(seconds)
        print_table_row(case, len(train), statistics.fmean(accuracies), min(accuracies), statistics.fmean(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
