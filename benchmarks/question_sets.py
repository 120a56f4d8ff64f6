"""Loaders that convert the public question answering data sets to foreknow's examples and facts."""

import hashlib
from collections import defaultdict

import numpy as np
from common import get_dataset_directory

from foreknow.data.facts import Facts
from foreknow.evaluation.splits import split_groups
from foreknow.io.facts import read_facts
from foreknow.io.questions import read_questions
from foreknow.io.text import read_lines
from foreknow.tasks.question_answering.dataset import read_passages

TEST_FRACTION = 0.2


def load_metaqa(hops, split_name):
    return list(read_questions(get_dataset_directory("metaqa") / f"{hops}hop" / f"qa_{split_name}.txt.gz"))


def load_film_facts(percentage=100):
    """Return `percentage` percent of MetaQA's facts. 50 is the published subset; others are selected by a hash."""
    if percentage == 50:
        return read_facts(get_dataset_directory("metaqa") / "kb_half.txt.gz")
    facts = read_facts(get_dataset_directory("metaqa") / "kb.txt.gz")
    return Facts.from_rows(
        triple for triple in facts if hashlib.sha256("|".join(triple).encode()).digest()[1] < 256 / 100 * percentage
    )


def load_articles():
    return read_passages(get_dataset_directory("metaqa_text") / "wiki_intros.tsv.gz")


def load_wikimovies():
    """Return `(train, test)` questions."""
    return split_groups(
        [[example] for example in read_questions(get_dataset_directory("wikimovies") / "qa_train_10k.txt.gz")],
        TEST_FRACTION,
        0,
    )


def load_pathquestion(hops):
    """Return `(facts, train, test)`. Questions are split by relation path, because paraphrases have the same path."""
    questions_by_path = defaultdict(list)
    for line in read_lines(get_dataset_directory("pathquestion") / f"PQ-{hops}H.txt.gz"):
        text, answers, path = line.strip().split("\t")
        answer_names = answers[answers.index("(") + 1 : -1].split("/")
        questions_by_path[path].append({"question": text, "answers": [answer for answer in answer_names if answer]})
    train, test = (
        list(read_questions(rows)) for rows in split_groups(list(questions_by_path.values()), TEST_FRACTION, 0)
    )
    return read_facts(get_dataset_directory("pathquestion") / f"{hops}H-kb.txt"), train, test


_RELATION_TEMPLATES = {
    "directed_by": ("were directed by {}", "did {} direct"),
    "written_by": ("were written by {}", "did {} write"),
    "starred_actors": ("star {}", "did {} act in"),
    "release_year": ("were released in {}", "came out in {}"),
}


def generate_conjunctive_questions(facts, count, seed, include_years=True):
    """Generate questions with two unmarked entities. Each condition alone matches more films than their conjunction."""
    rng = np.random.default_rng(seed)
    conditions_by_film = defaultdict(list)
    films_by_condition = defaultdict(set)
    for film, relation, value in facts:
        if relation in _RELATION_TEMPLATES and (include_years or relation != "release_year"):
            conditions_by_film[film].append((relation, value))
            films_by_condition[relation, value].add(film)
    candidates = [conditions for conditions in conditions_by_film.values() if len(conditions) > 1]
    rows = []
    while len(rows) < count:
        conditions = candidates[rng.integers(len(candidates))]
        pair = [conditions[index] for index in rng.choice(len(conditions), 2, replace=False)]
        answers_to_both = films_by_condition[pair[0]] & films_by_condition[pair[1]]
        if pair[0][1] != pair[1][1] and all(
            len(films_by_condition[condition]) > len(answers_to_both) for condition in pair
        ):
            first, second = (rng.choice(_RELATION_TEMPLATES[relation]).format(value) for relation, value in pair)
            rows.append({"question": f"which films {first} and {second}", "answers": sorted(answers_to_both)})
    return list(read_questions(rows))
