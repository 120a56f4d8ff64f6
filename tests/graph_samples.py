"""Small graphs with a known structure."""

import random


def build_family_facts(count=40):
    """Return facts about `count` families of three generations. Each fact can be inferred from the others."""
    facts = []
    for index in range(count):
        grandpa, grandma, parent, ann, bob = (
            f"{role}{index}" for role in ("grandpa", "grandma", "parent", "ann", "bob")
        )
        facts += [(grandpa, "spouse", grandma), (grandma, "spouse", grandpa)]
        facts += [(ann, "sibling", bob), (bob, "sibling", ann)]
        facts += [(elder, "parent", parent) for elder in (grandpa, grandma)]
        facts += [(parent, "parent", child) for child in (ann, bob)]
        facts += [(elder, "grandparent", child) for elder in (grandpa, grandma) for child in (ann, bob)]
    return facts


def split_rows(rows, count, seed=0):
    """Return the shuffled training rows, and `count` test rows."""
    rows = random.Random(seed).sample(rows, len(rows))
    return rows[count:], rows[:count]


def build_community_graph(size=150, seed=0, noise=2.0):
    """Return the edges of a block model with three groups, and labelled rows with two noisy features."""
    rng = random.Random(seed)
    names = ("red", "green", "blue")
    pairs = [(a, b) for a in range(size) for b in range(a) if rng.random() < (15 if a % 3 == b % 3 else 0.5) / size]
    rows = [
        {"node": f"n{n}", "x": rng.gauss(n % 3 == 0, noise), "y": rng.gauss(n % 3 == 1, noise), "label": names[n % 3]}
        for n in range(size)
    ]
    return [(f"n{a}", f"n{b}") for a, b in pairs], rows
