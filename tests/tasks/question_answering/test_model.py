import copy
import json

import numpy as np
import pytest
import torch
from films import ARTICLES, DIRECTOR, FACTS, FILMS, PEOPLE, STARS, build_questions
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.tasks.question_answering import path_reasoner
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.ranking import rank_candidates
from foreknow.tasks.registry import get_task

TRAIN = FILMS[:110]
TEST = FILMS[110:]
FILM = TEST[0]
HALF = FACTS[1::2]
pytestmark = pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")


@pytest.fixture(scope="module")
def trained(encoder):
    return fk.train("answer", build_questions(TRAIN), facts=FACTS, encoder=encoder, hops=2, epochs=4)


@pytest.fixture(scope="module")
def document_model(encoder):
    options = {"facts": HALF, "documents": ARTICLES, "encoder": encoder, "hops": 1, "epochs": 4}
    return fk.train("answer", build_questions(TRAIN, 1), **options)


@pytest.fixture
def model(trained):
    return copy.copy(trained)


def test_paths_are_learned_from_answers_alone(model):
    assert model.evaluate(build_questions(TEST))["f1"] > 0.98
    assert model.report["held_out"]["hits_at_1"] > 0.95


def test_brackets_case_and_a_typo_do_not_matter(model):
    spellings = [FILM, FILM.lower(), FILM.upper(), f"[{FILM[:3]}{FILM[4:]}]"]
    results = model.predict([f"director of {name}" for name in spellings])
    assert [result["prediction"] for result in results] == [[DIRECTOR[FILM]]] * 4
    assert list(results[-1]["read_as"].values()) == [FILM]


def test_evidence_is_the_path_and_the_answer_needs_it(model):
    film = next(film for film in TEST if list(DIRECTOR.values()).count(DIRECTOR[film]) > 1)
    best = model.ask(f"film like [{film}]")["answers"][0]
    path = [[name, "director", DIRECTOR[film]] for name in (film, best["answer"])]
    assert [item["fact"] for item in best["evidence"]] == path
    assert best["answer"] not in model.remove(path[1:]).ask(f"film like [{film}]")["prediction"]


def test_what_cannot_be_answered_says_why(model):
    unknown = model.ask(f"director of [{FILM.split()[0]} Quux]")
    assert unknown["prediction"] == [] and FILM in unknown["near"]
    for text, reason in {
        f"how many star in {FILM}": "a count",
        f"oldest star in {FILM}": "a comparison",
        f"who is not a star in {FILM}": "a negation",
        "director of": "names nothing",
        "": "names nothing",
    }.items():
        result = model.ask(text)
        assert result["prediction"] == [] and reason in result["reason"]


def test_answers_follow_updates(model):
    queries = "director of Brand New Film"
    model.add([("Brand New Film", "director", "Some Newcomer"), ("Brand New Film", "alias", "BNF")])
    assert model.ask(queries)["prediction"] == model.ask("director of BNF")["prediction"] == ["Some Newcomer"]
    assert model.replace([("Brand New Film", "director", PEOPLE[0])]).ask(queries)["prediction"] == [PEOPLE[0]]
    assert model.remove([("Brand New Film", "director", PEOPLE[0])]).ask(queries)["prediction"] == []


def test_a_failed_update_leaves_the_model_whole(document_model, monkeypatch):
    model = copy.copy(document_model)
    queries = build_questions(TEST[:5], 1)
    before = model.predict(queries, explain=True)
    with pytest.raises(fk.ForeknowError, match="Nothing was removed.*lacks 1 fact"):
        model.remove([HALF[0], ("a", "b", "c")])
    with pytest.raises(fk.ForeknowError, match=f"Did you mean '{FILM}'"):
        model.remove(documents=[FILM + "x"])
    monkeypatch.setattr(FrozenEncoder, "encode_texts", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.add([("a", "director", "b")], [{"text": "It met Ann Lee."}])
    assert model.predict(queries, explain=True) == before


def test_text_fills_gaps_in_the_facts(document_model):
    assert document_model.evaluate(build_questions(TEST, 1))["f1"] > 0.9
    film = next(film for film in TEST if (film, "director", DIRECTOR[film]) not in HALF)
    assert document_model.ask(f"director of {film}")["answers"][0]["evidence"][0]["document"] == film
    assert document_model.ask(f"how many star in {film}")["best_passage"]["document"] == film
    assert copy.copy(document_model).remove(documents=film).ask(f"director of {film}")["prediction"] != [DIRECTOR[film]]


def test_only_new_passages_are_encoded(document_model, monkeypatch):
    encoded = []
    encode_mentions = FrozenEncoder.encode_mentions
    monkeypatch.setattr(
        FrozenEncoder, "encode_mentions", lambda *args: encoded.extend(args[2]) or encode_mentions(*args)
    )
    article = {"title": "Brand New Film", "text": f"It was good for {PEOPLE[0]}. It met {PEOPLE[-1]} and {PEOPLE[-2]}."}
    model = copy.copy(document_model).add(documents=[article])
    assert len(encoded) == 1 and model.ask("director of Brand New Film")["prediction"] == [PEOPLE[0]]
    assert model.predict(build_questions(TEST[:5], 1)) == document_model.predict(build_questions(TEST[:5], 1))


def test_a_model_that_never_read_refuses_documents(model):
    with pytest.raises(fk.ForeknowError, match="trained without documents"):
        model.add(documents=ARTICLES)


def test_two_conditions(model):
    rows = [
        {"question": f"star in [{a}] and star in [{b}]", "answers": list({*STARS[a]} & {*STARS[b]})}
        for a in TEST
        for b in TEST
        if a < b
    ]
    assert model.evaluate([row for row in rows if len(row["answers"]) == 1])["f1"] > 0.9


def test_a_hub_is_answered_in_full_or_refused(model, monkeypatch):
    model.add([(FILM, "star", f"extra {n}") for n in range(21_000)])
    result, other = model.predict([f"star in [{FILM}]", f"director of [{TEST[1]}]"])
    assert len(result["prediction"]) == 21_002 and other["prediction"] == [DIRECTOR[TEST[1]]]
    monkeypatch.setattr(path_reasoner, "EXHAUSTIVE_BUDGET", path_reasoner.PREDICTION_BUDGET)
    (result,) = model.predict([f"star in [{FILM}]"])
    assert result["prediction"] == [] and result["incomplete"] and "links in one hop" in result["reason"]


def test_every_exact_name_is_a_topic(model):
    assert len(model.linker.link_question("star in " + " and ".join(TEST[:7])).topics) == 7


def test_unknown_key_fails_an_update(model):
    for update in (model.add, model.replace, model.remove):
        for knowledge in ({"facts": FACTS[:1]}, {"documents": ARTICLES[:1]}):
            with pytest.raises(fk.ForeknowError, match="key.*Nope"):
                update(key="Nope", **knowledge)


def test_scored_questions_are_not_trained_on(encoder):
    rows = build_questions(FILMS[:10], 1)
    model = fk.train("answer", rows, dev=rows[:4], facts=FACTS, encoder=encoder, hops=1, epochs=0.01)
    assert model.report["questions"] == len(rows) - 4
    assert model.evaluate([*rows[:2], {"question": "who", "answers": []}])["unlabelled"] == 1


def test_no_questions_are_needed(encoder):
    model = fk.train("answer", facts=FACTS, encoder=encoder, epochs=3)
    rows = [{"question": f"who is the director of {film}", "answers": [DIRECTOR[film]]} for film in TEST]
    assert model.evaluate(rows)["hits_at_1"] > 0.9 and not model.report["calibrated"]


@pytest.mark.parametrize("options", [{"method": "graftnet", "entities": 10, "passages": 1}, {"fusion": "late"}])
def test_other_methods_learn_and_are_stored_whole(encoder, tmp_path, options):
    knowledge = {"facts": HALF, "documents": ARTICLES, "encoder": encoder, "hops": 2}
    model = fk.train("answer", build_questions(TRAIN, 1), out=tmp_path / "model", epochs=2, **knowledge, **options)
    queries = build_questions(TEST, 1)
    assert model.evaluate(queries)["hits_at_1"] > 0.8
    results = model.predict(queries, explain=True)
    assert fk.load(tmp_path / "model").predict(queries, explain=True) == results
    assert all(answer["evidence"] for result in results for answer in result["answers"])
    assert model.add([("New Film", "director", "New Name")]).ask("director of New Film")["question"]


@pytest.mark.parametrize("method_options", [{}, {"method": "graftnet", "passages": 1}])
def test_documents_alone(encoder, tmp_path, method_options):
    options = {"documents": ARTICLES, "encoder": encoder, "hops": 1, "epochs": 12, **method_options}
    fk.train("answer", build_questions(TRAIN, 1), out=tmp_path / "model", **options)
    assert fk.load(tmp_path / "model").evaluate(build_questions(TEST, 1))["hits_at_1"] > 0.8


def test_batching_does_not_change_probabilities(document_model):
    queries = [document_model.linker.link_question(row["question"]) for row in build_questions(TEST[:4], 1)]
    batched = rank_candidates(document_model.reasoners, queries)
    separate = np.concatenate(
        [rank_candidates(document_model.reasoners, [question]).probabilities for question in queries]
    )
    assert batched.probabilities == pytest.approx(separate, abs=1e-4)


def test_missing_answers_are_counted_and_listed(model):
    rows = [*build_questions(TEST[:2], 1), {"question": f"director of {FILM}", "answers": "Nobody Known"}]
    with pytest.warns(fk.ForeknowWarning, match=r"1 answer cannot be found(?s:.*)'Nobody Known' \(row 5\)"):
        assert model.evaluate(rows)["missing_answers"] == 1


def test_compare_finds_that_knowledge_helps(encoder):
    result = fk.compare("answer", build_questions(FILMS, 1), facts=FACTS, encoder=encoder, hops=1, epochs=1, seeds=2)
    assert result.verdict == "helps" and max(result.without) < 0.3


def test_link_embeddings_start_the_lookup_table(encoder, tmp_path):
    links = fk.train("link", FACTS, epochs=3, out=tmp_path / "links")
    options = {"method": "graftnet", "embeddings": tmp_path / "links", "learning_rate": 1e-9, "epochs": 0.01}
    (method,) = fk.train("answer", facts=FACTS, encoder=encoder, **options).reasoners
    initial_vectors = method.network.entity_embeddings.weight[list(map(method.entities.index, links.entities))].detach()
    assert np.corrcoef(*(torch.pdist(vectors) for vectors in (initial_vectors, links.entity_vectors)))[0, 1] > 0.8


def test_training_questions_are_counted_as_leaked_and_not_scored(encoder, tmp_path):
    rows = build_questions(FILMS[:10], 1)
    fk.train("answer", rows[:12], facts=FACTS, encoder=encoder, hops=1, epochs=0.01, out=tmp_path / "model")
    model = fk.load(tmp_path / "model")
    respelled = {"question": f"Director of {FILMS[0].upper()}?", "answers": rows[0]["answers"]}
    clean_metrics = model.evaluate(rows[12:])
    assert clean_metrics["leaked"] == 0
    assert model.evaluate([respelled, *rows[10:]]) == clean_metrics | {"leaked": 3}
    with pytest.warns(fk.ForeknowWarning, match="training scores"):
        metrics = model.evaluate(rows[:4])
    assert (metrics["leaked"], metrics["examples"]) == (4, 4)


@pytest.mark.parametrize("name", ["format-1-answer", "format-1-graftnet"])
def test_format_1_models_predict_as_before_also_when_saved_again(name, tmp_path):
    case = json.loads((STORED_DIRECTORY / f"{name}.json").read_text())
    migrated = fk.load(STORED_DIRECTORY / name)
    migrated.save(tmp_path)
    for model in (migrated, fk.load(tmp_path)):
        assert model.is_updated and (model.fact_count, model.passage_count) == (24, 8)
        assert "leaked" not in model.evaluate(build_questions(FILMS[:1], 1))
        for actual, expected in zip(model.predict(case["examples"]), case["results"], strict=True):
            assert actual["prediction"] == expected["prediction"]
            assert actual["probability"] == pytest.approx(expected["probability"], abs=1e-3)


def test_plain_output_has_a_reason_only_with_explain(model):
    format_prediction = get_task("answer").format_prediction
    question = f"how many star in {FILM}"
    assert format_prediction(model.predict([question])[0]) == "\t0.000"
    assert format_prediction(model.ask(question)) == (
        f"\n{question}\nNo answer. The question asks for a count ('how many'), which this model cannot give."
    )


def test_graftnet_options_are_refused_for_path_following():
    with pytest.raises(fk.ForeknowError, match='passages=3 applies only to GRAFT-Net.*method="graftnet"'):
        fk.train("answer", facts=FACTS, passages=3)
