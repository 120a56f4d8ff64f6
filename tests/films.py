"""Synthetic facts, articles and questions about films."""

import random

_SYLLABLES = ["ka", "lo", "mi", "ru", "te", "vo", "zan", "bel", "dor", "fin", "gul", "pex"]


def _generate_names(count, rng):
    def generate_word():
        return "".join(rng.choices(_SYLLABLES, k=3)).title()

    return list({f"{generate_word()} {generate_word()}": None for _ in range(count)})


_rng = random.Random(0)
_all_names = _generate_names(200, _rng)
FILMS = _all_names[:140]
PEOPLE = _all_names[140:]
DIRECTOR = {film: _rng.choice(PEOPLE[:30]) for film in FILMS}
STARS = {film: _rng.sample(PEOPLE[20:], 2) for film in FILMS}
FACTS = [
    *((film, "director", person) for film, person in DIRECTOR.items()),
    *((film, "star", person) for film, people in STARS.items() for person in people),
]
ARTICLES = [
    {"title": film, "text": f"It was good for {DIRECTOR[film]}. It met {' and '.join(STARS[film])}."} for film in FILMS
]


def build_questions(films, hops=2):
    rows = []
    for film in films:
        rows += [(f"director of [{film}]", [DIRECTOR[film]]), (f"star in [{film}]", STARS[film])]
        similar_films = [other for other in FILMS if other != film and DIRECTOR[other] == DIRECTOR[film]]
        rows += [(f"film like [{film}]", similar_films)] * bool(similar_films and hops > 1)
    return [{"question": text, "answers": answers} for text, answers in rows]
