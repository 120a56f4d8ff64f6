"""Synthetic inputs of any size for each task. Only the standard library is imported.

The files are written to the working directory. `write_<task>_inputs` writes the training data and the knowledge.
`write_<task>_queries` writes the rows to predict, as a stream, because there may be a million.
"""

import csv
import itertools
import json
import math
from pathlib import Path

NOUNS = ["order", "parcel", "invoice", "screen", "battery", "account", "ticket", "cable", "refund", "delivery"]
ADJECTIVES_BY_LABEL = {"good": ["great", "quick", "lovely", "perfect"], "bad": ["broken", "late", "awful", "wrong"]}
TOWNS = ["Rome", "Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Porto"]
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def write_csv(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(itertools.chain([header], rows))


def write_lines(path, texts):
    with Path(path).open("w", encoding="utf-8") as file:
        file.writelines(f"{text}\n" for text in texts)


def generate_name(number):
    """Return a name of four syllables that is unique for each `number` below 24 million."""
    # The multiplier is coprime to the modulus, so this is a permutation.
    number = (number * 7_654_321 + 99) % len(SYLLABLES) ** 4
    base = len(SYLLABLES)
    return "".join(SYLLABLES[number // base**position % base] for position in range(4)).title()


def _generate_reviews(count, rng):
    for _ in range(count):
        label = rng.choice(list(ADJECTIVES_BY_LABEL))
        subject = f"my {rng.choice(NOUNS)} {rng.randrange(10**4)} from {rng.choice(TOWNS)}"
        yield f"{subject} was {rng.choice(ADJECTIVES_BY_LABEL[label])}", label


def write_text_inputs(count, rng):
    write_csv("train.csv", ["text", "label"], _generate_reviews(count, rng))
    write_lines("my.rules", ['text matches "broken" -> label = "bad"', '2: text matches "great" -> label = "good"'])


def write_text_queries(count, rng):
    write_csv("rows.csv", ["text"], (row[:1] for row in _generate_reviews(count, rng)))


_LOAN_COLUMNS = ["age", "town", *(f"x{index}" for index in range(8))]


def _generate_loans(count, rng):
    for _ in range(count):
        age = rng.randint(12, 70)
        features = [round(rng.gauss(0, 1), 3) for _ in range(8)]
        yield (
            age,
            rng.choice(TOWNS),
            *features,
            "approved" if age >= 18 and features[0] + features[1] > -0.5 else "refused",
        )


def write_tabular_inputs(count, rng):
    write_csv("train.csv", [*_LOAN_COLUMNS, "label"], _generate_loans(count, rng))
    write_lines("my.rules", ['age < 18 -> label != "approved"', '?: x0 > 1 -> label = "approved"'])


def write_tabular_queries(count, rng):
    write_csv("rows.csv", _LOAN_COLUMNS, (row[:-1] for row in _generate_loans(count, rng)))


def _generate_sentences(count, rng):
    for _ in range(count):
        tokens = ["Ann", generate_name(rng.randrange(10**6)), "sent", "a", rng.choice(NOUNS), "to", rng.choice(TOWNS)]
        yield {"tokens": tokens, "tags": ["B-PER", "I-PER", "O", "O", "O", "O", "B-LOC"]}


def write_tag_inputs(count, rng):
    write_lines("train.jsonl", map(json.dumps, _generate_sentences(count, rng)))
    write_lines("my.rules", ['2: forall i: word[i] matches "^[a-z]" -> tag[i] = "O"', 'at most 1 of spans("LOC")'])


def write_tag_queries(count, rng):
    write_lines("rows.txt", (" ".join(row["tokens"]) for row in _generate_sentences(count, rng)))


def write_answer_inputs(count, rng):
    """Write `count` facts, 4 per film, an article for every 100th film, and one question per 50 facts."""
    film_count = count // 4
    facts = []
    questions = []
    for film in map(generate_name, range(film_count)):
        director, *stars = (
            f"{generate_name(index)} {generate_name(index + 1)}"
            for index in rng.sample(range(10**6, 10**6 + film_count), 4)
        )
        facts += [(film, "directed by", director), *((film, "starring", star) for star in stars)]
        questions += [(f"who directed {film}", director), (f"who starred in {film}", "|".join(stars))]
    write_csv("facts.csv", ["subject", "relation", "object"], facts)
    documents = ((film, f"{film} is a film that was {relation} {person}.") for film, relation, person in facts[::400])
    write_csv("documents.csv", ["title", "text"], documents)
    write_csv("train.csv", ["question", "answers"], rng.sample(questions, count // 50))


def write_answer_queries(count, rng):
    templates = ["who directed {}", "who starred in {}"]
    write_csv(
        "rows.csv",
        ["question"],
        ([rng.choice(templates).format(generate_name(rng.randrange(250)))] for _ in range(count)),
    )


def write_link_inputs(count, rng):
    """Write `count` facts, 10 per entity, each within a cluster of 20 entities."""
    heads = (rng.randrange(count // 10) for _ in range(count))
    facts = (
        (generate_name(head), f"r{rng.randrange(10)}", generate_name(head // 20 * 20 + rng.randrange(20)))
        for head in heads
    )
    write_csv("train.csv", ["subject", "relation", "object"], facts)
    write_lines("my.rules", ["2: forall x, y: r0(x, y) -> r0(y, x)"])


def write_link_queries(count, rng):
    rows = ((generate_name(rng.randrange(100)), f"r{rng.randrange(10)}", "?") for _ in range(count))
    write_csv("rows.csv", ["subject", "relation", "object"], rows)


def write_nodes_inputs(count, rng):
    """Write `count` nodes with 4 features and 3 outgoing edges, mostly within the class. 10% of them are labelled."""
    edges = (
        (node, rng.randrange(count // 4) * 4 + (node % 4 if rng.random() < 0.8 else rng.randrange(4)))
        for node in range(count)
        for _ in range(3)
    )
    write_csv(
        "facts.csv",
        ["subject", "relation", "object"],
        ((generate_name(source), "cites", generate_name(target)) for source, target in edges),
    )
    rows = (
        [
            generate_name(index),
            *(round(rng.gauss(index % 4 == feature_index, 1), 3) for feature_index in range(4)),
            NOUNS[index % 4] * (rng.random() < 0.1),
        ]
        for index in range(count)
    )
    write_csv("train.csv", ["node", "a", "b", "c", "d", "label"], rows)
    write_lines("my.rules", ["1: forall x, y: cites(x, y) -> label(x) = label(y)"])


def write_nodes_queries(count, rng):
    write_csv("rows.csv", ["node"], ([generate_name(rng.randrange(200))] for _ in range(count)))


def _simulate_pendulum(count, rng, angle=1.0):
    velocity = 0.0
    for step in range(count):
        yield step / 10, round(angle + rng.gauss(0, 0.01), 4)
        for _ in range(5):  # Midpoint steps of 0.02 for angle_tt = -2 sin(angle).
            velocity -= 0.02 * 2 * math.sin(angle + 0.01 * velocity)
            angle += 0.02 * (velocity + 0.02 * math.sin(angle + 0.01 * velocity))


def _write_pendulum_equations():
    write_lines("my.toml", ['equations = ["angle_tt = -g*sin(angle) + ?"]', "[constants]", 'g = "?"'])


def write_forecast_inputs(count, rng):
    write_csv("train.csv", ["t", "angle"], _simulate_pendulum(count, rng))
    _write_pendulum_equations()


def write_forecast_queries(count, rng):
    write_csv("rows.csv", ["t", "angle"], _simulate_pendulum(count, rng))


def _simulate_trajectories(count, rng):
    return ((run, *row) for run in range(count // 50) for row in _simulate_pendulum(50, rng, rng.uniform(0.3, 1.5)))


def write_runs_inputs(count, rng):
    """Write forecasting data of `count` rows, in trajectories of 50 rows."""
    write_csv("train.csv", ["run", "t", "angle"], _simulate_trajectories(count, rng))
    _write_pendulum_equations()


def write_runs_queries(count, rng):
    write_csv("rows.csv", ["run", "t", "angle"], _simulate_trajectories(count, rng))


def write_solve_inputs(count, rng):
    times = (2 * index / count for index in range(count))
    write_csv("train.csv", ["t", "u"], ((t, 3 * math.exp(-1.5 * t) + rng.gauss(0, 0.05)) for t in times))
    problem = ['equations = ["u_t = -k*u"]', 'conditions = ["u(t=0) = 3"]', "[domain]", "t = [0, 2]"]
    write_lines("my.toml", [*problem, "[constants]", 'k = "?"'])


def write_solve_queries(count, rng):
    write_csv("rows.csv", ["t"], ([2 * rng.random()] for _ in range(count)))


def write_discover_inputs(count, rng):
    """Write a sum of three waves that solves u_t = -u_x + 0.1*u_xx, on a square grid, as a table in long format."""
    grid_size = math.isqrt(count)

    def evaluate_solution(t, x):
        return sum(
            math.exp(-0.1 * wavenumber * wavenumber * t) * math.sin(wavenumber * (x - t) + wavenumber)
            for wavenumber in (1, 2, 3)
        ) + rng.gauss(0, 0.01)

    grid = ((3 * i / grid_size, 2 * math.pi * j / grid_size) for i in range(grid_size) for j in range(grid_size))
    write_csv("train.csv", ["t", "x", "u"], ((t, x, round(evaluate_solution(t, x), 5)) for t, x in grid))


def write_markov_inputs(count, rng):
    """Write `count` people with 3 friends each, of whom 20% are observed to smoke."""
    friends = (
        f"friends({generate_name(index)}, {generate_name(rng.randrange(count))})"
        for index in range(count)
        for _ in range(3)
    )
    write_lines("facts.db", [*friends, *(f"smokes({generate_name(index)})" for index in range(0, count, 5))])
    write_lines(
        "my.rules", ["0.5: forall x, y: friends(x, y) and smokes(x) -> smokes(y)", "1: forall x: not smokes(x)"]
    )


def write_horn_inputs(count, rng):
    """Write a forest of probabilistic edges, with 10 nodes per tree."""
    edges = (
        f"0.{rng.randint(5, 9)}::edge(n{index // 10 * 10 + rng.randrange(index % 10)}, n{index})."
        for index in range(count)
        if index % 10
    )
    write_lines("my.pl", [*edges, "path(X, Y) :- edge(X, Y).", "path(X, Y) :- edge(X, Z), path(Z, Y)."])


def write_infill_inputs(count, rng):
    write_lines("train.txt", (sentence for sentence, _ in _generate_reviews(count, rng)))


def write_infill_queries(count, rng):
    write_lines("rows.txt", (sentence.replace("from", "____") for sentence, _ in _generate_reviews(count, rng)))


def _write_square_image(path, grey, x, y, image_size=64):
    rows = (
        bytes(grey if abs(x - left) < 8 > abs(y - top) else 255 for left in range(image_size))
        for top in range(image_size)
    )
    Path(path).write_bytes(b"P5 %d %d 255\n" % (image_size, image_size) + b"".join(rows))
    return path


def write_repose_inputs(count, rng):
    def write_pair(number):
        grey = rng.randrange(200)
        coordinates = [rng.randint(8, 56) for _ in range(4)]
        source = _write_square_image(f"{number}a.pgm", grey, *coordinates[:2])
        target = _write_square_image(f"{number}b.pgm", grey, *coordinates[2:])
        return source, json.dumps([*coordinates[2:], 2]), target

    write_csv("train.csv", ["image", "keypoints", "target"], map(write_pair, range(count)))


def write_repose_queries(count, rng):
    rows = ((f"{rng.randrange(40)}a.pgm", f"{rng.randint(8, 56)} {rng.randint(8, 56)} 2") for _ in range(count))
    write_csv("rows.csv", ["image", "keypoints"], rows)
