"""Generators of small synthetic data sets, and writers for them."""

import csv
import random

PEOPLE = ["Ann Lee", "Bob", "Eva Kim", "Tom"]
CITIES = ["Rome", "New York", "Oslo"]
POSITIVE_WORDS = ["good", "great", "fine"]
NEGATIVE_WORDS = ["bad", "dull", "poor"]
OTHER_WORDS = ["the", "film", "is", "was", "met", "in", "left", "for", "but", "."]
WORDS = [*" ".join(PEOPLE + CITIES).lower().split(), *POSITIVE_WORDS, *NEGATIVE_WORDS, *OTHER_WORDS]
ANIMAL_LABELS = ["dog|animal", "cat|animal", "car"]
ANIMAL_RULES = "dog -> animal\ncat -> animal\nexactly 1 of (dog, cat, car)\nnot (car and animal)\n"


def _build_span_tags(text, span_type):
    return [f"B-{span_type}", *[f"I-{span_type}"] * text.count(" ")]


def generate_sentences(count, seed=0):
    """Return sentences such as "Bob left for Rome ." with BIO tags."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        subject = rng.choice(PEOPLE)
        verb_tokens = rng.choice(["met", "left for", "was in"]).split()
        names, span_type = (PEOPLE, "PER") if verb_tokens == ["met"] else (CITIES, "LOC")
        name = rng.choice(names)
        tokens = [*subject.split(), *verb_tokens, *name.split(), "."]
        tags = [*_build_span_tags(subject, "PER"), *["O"] * len(verb_tokens), *_build_span_tags(name, span_type), "O"]
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def generate_reviews(count, seed=0):
    """Return texts whose last word determines the label, "pos" or "neg"."""
    rng = random.Random(seed)
    labels = (rng.choice(["pos", "neg"]) for _ in range(count))
    return [
        {"text": f"the film is {rng.choice(POSITIVE_WORDS if label == 'pos' else NEGATIVE_WORDS)}", "label": label}
        for label in labels
    ]


def generate_animals(count, seed=0, noise=0.6):
    """Return multilabel rows that satisfy `ANIMAL_RULES`. The features are one-hot vectors plus Gaussian noise."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        class_index = rng.randrange(len(ANIMAL_LABELS))
        features = {
            f"x{index}": round(float(index == class_index) + rng.gauss(0, noise), 3)
            for index in range(len(ANIMAL_LABELS))
        }
        rows.append(features | {"label": ANIMAL_LABELS[class_index]})
    return rows


def generate_loans(count, seed=0):
    """Return applications. Minors are always refused, and otherwise the income determines the label."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        age = rng.randint(12, 60)
        income = round(rng.gauss(0, 1), 2)
        label = "approved" if age >= 18 and income + rng.gauss(0, 0.2) > -0.5 else "refused"
        rows.append({"age": age, "income": income, "city": rng.choice(CITIES), "label": label})
    return rows


def drop_columns(rows, *columns):
    """Return copies of `rows` that lack `columns`."""
    return [{key: value for key, value in row.items() if key not in columns} for row in rows]


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_conll(path, rows):
    blocks = ("".join(f"{token} {tag}\n" for token, tag in zip(row["tokens"], row["tags"])) for row in rows)
    path.write_text("\n".join(blocks))
    return str(path)
