import itertools
import json
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from figures import SENTENCES, write_tiny_t5
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import InfillingDataset, read_segments
from foreknow.tasks.infilling.model import InfillingModel
from foreknow.tasks.infilling.network import InfillGenerator, TokenLimits
from foreknow.tasks.infilling.objective import ContentMatchingCritic, InfillingObjective
from foreknow.tasks.infilling.task import InfillingTask
from foreknow.tasks.infilling.templates import Template, sample_template


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return write_tiny_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def model(t5):
    return fk.train("infill", SENTENCES, encoder=t5, epochs=8, learning_rate=0.01)


def test_training_lowers_the_perplexity(model, t5):
    untrained = InfillingModel(InfillGenerator(t5))
    assert model.evaluate(SENTENCES)["perplexity"] < untrained.evaluate(SENTENCES)["perplexity"] / 3


@pytest.mark.parametrize(
    "template",
    [
        "____",
        "El ____ de  Muñoz, «____»!",
        "<extra_id_1> ____ </s> my_name _ 日本 \ud800",
        "the ____ and " * 150,
        "word " * 300 + "____ " + "more " * 300 + "___ ___.",
    ],
    ids=range(5),
)
def test_the_text_around_the_blanks_is_copied(t5, template):
    """The weights are random, with a bias towards ending a blank, so that no fill reaches the token limit."""
    generator = InfillGenerator(t5)
    bias = torch.zeros_like(generator.logit_mask).index_fill(0, generator.sentinel_ids, 5)
    generator.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bias)
    (result,) = InfillingModel(generator).predict([template], seed=1)
    contexts = re.split(r"(?<!\w)_+(?: _+)*(?!\w)", template.strip())
    assert len(result["fills"]) == len(contexts) - 1 and all(result["fills"])
    assert result["prediction"] == "".join(itertools.chain(*zip(contexts, [*result["fills"], ""])))
    assert not any("_" in fill or "<" in fill for fill in result["fills"])


def test_samples_follow_the_distribution_of_log_prob(t5):
    generator = InfillGenerator(t5, TokenLimits(max_fill_tokens=2)).requires_grad_(False)
    allowed_ids = [token_id for (token_id,) in generator.tokenize_texts(["cat", "dog"])]
    generator.logit_mask.fill_(-math.inf)[allowed_ids] = 0
    prompts = generator.build_prompts(Template.parse("the ____ purrs ____", ""))
    encoded = generator.encode_prompts(prompts)
    fills = [list(fill) for length in (1, 2) for fill in itertools.product(allowed_ids, repeat=length)]
    outcomes = [list(outcome) for outcome in itertools.product(fills, repeat=2)]
    probabilities = generator.log_prob(encoded, [0] * len(outcomes), outcomes).exp()
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)
    samples, log_probs = generator.generate_fills(encoded, prompts, [0] * 4000, [np.random.default_rng(0)] * 4000)
    indices = list(map(outcomes.index, samples))
    counts = Counter(indices)
    assert max(abs(counts[index] / 4000 - probabilities[index]) for index in range(len(outcomes))) < 0.03
    np.testing.assert_allclose(np.exp(log_probs), probabilities[indices], rtol=1e-4)


def test_log_prob_is_the_pretrained_distribution_renormalized_over_allowed_tokens(t5):
    generator = InfillGenerator(t5).requires_grad_(False)
    (prompt,) = generator.build_prompts(Template.parse("the ____ purrs", ""))
    (fill,) = generator.tokenize_texts(["cat"])
    start, end = generator.sentinel_ids[:2].tolist()
    output = generator.model(torch.tensor([prompt.token_ids]), labels=torch.tensor([[start, *fill, end]]))
    weights = output.logits[0].exp()
    allowed = weights[:, generator.logit_mask == 0].sum(1)
    expected = weights[1, fill[0]] / allowed[1] * weights[2, end] / (allowed[2] + weights[2, end])
    actual = generator.log_prob(generator.encode_prompts([prompt]), [0], [[fill]]).exp()
    assert actual.item() == pytest.approx(expected.item(), 1e-4)


def test_batching_does_not_change_predictions(model):
    templates = ["the ____ .", "____ cat ____ again ____", "the old owl hoots ____ ."]
    for template, batched in zip(templates, model.predict(templates)):
        (single,) = model.predict([template])
        assert single["fills"] == batched["fills"]
        assert single["probability"] == pytest.approx(batched["probability"], 1e-3)
    assert model.predict(templates * 5, seed=1) == model.predict(templates * 5, seed=1)
    assert len({result["prediction"] for result in model.predict(templates[:1] * 20, seed=1)}) > 5


def test_sampled_templates_restore_their_sentence():
    rng = np.random.default_rng(0)
    for sentence in ["It was great.", "a b", '"Well," she said (twice), isn\'t it?', "one two three " * 5] * 50:
        template = sample_template(sentence.strip(), rng)
        assert template.fills and template.fill_blanks(template.fills) == sentence.strip()
        assert Template.parse(str(template), "").contexts == template.contexts
        assert "".join(template.contexts).strip()


def test_the_critic_ranks_draws_by_their_correct_fills():
    torch.manual_seed(0)
    critic = ContentMatchingCritic(torch.randn(10, 64))
    draws = [[[[1], [2, 3]]], [[[1], [7]]], [[[8], [7]]]]
    both_correct, one_correct, none_correct = critic(draws, None, draws[0])[:, 0].tolist()
    assert both_correct == pytest.approx(math.e) and both_correct > one_correct > none_correct


@pytest.mark.parametrize("method", ["learned", "binary", "reward", "fixed"])
def test_each_method_changes_the_generator_and_reports_its_samples(t5, method):
    baseline, constrained = (
        fk.train("infill", SENTENCES, encoder=t5, epochs=1, method=name) for name in ("base", method)
    )
    assert baseline.report["steps"] == constrained.report["steps"]
    assert 1 <= constrained.report["effective_samples"] <= 4
    assert not all(map(torch.equal, baseline.generator.parameters(), constrained.generator.parameters()))


def test_early_stopping_shortens_the_final_stage(t5):
    """The dev sentences have none of the training words, so every step makes them less probable."""
    dev = [f"{first} {second} zzz" for first in "jqx" for second in ("kk", "vv", "ww")]
    model = fk.train("infill", SENTENCES[:8], dev=dev, encoder=t5, epochs=50, learning_rate=0.02)
    assert model.report["steps"] == 10


def test_compare_reports_the_perplexities_of_separately_trained_models(t5):
    test = SENTENCES[::4]
    training = [sentence for sentence in SENTENCES if sentence not in test]
    options = {"encoder": t5, "epochs": 2, "learning_rate": 0.01}
    result = fk.compare("infill", SENTENCES, test=test, seeds=2, weight=100, **options)
    baseline = fk.train("infill", training, seed=1, **options).evaluate(test)["perplexity"]
    constrained = fk.train("infill", training, seed=1, method="learned", weight=100, **options).evaluate(test)
    # `compare` scores in mixed precision, so the tolerance is a fraction of the difference between the variants.
    tolerance = abs(baseline - constrained["perplexity"]) / 4
    assert result.scores_without[1] == pytest.approx(baseline, abs=tolerance)
    assert result.scores_with[1] == pytest.approx(constrained["perplexity"], abs=tolerance)
    assert result.examples == 36 and result.without == pytest.approx(-np.log(result.scores_without))
    assert result.gain.mean == pytest.approx(np.log(np.divide(result.scores_without, result.scores_with)).mean())
    assert f"{np.mean(result.scores_without):.2f} without it and {np.mean(result.scores_with):.2f} with" in str(result)


def test_compare_holds_out_a_quarter_and_needs_a_constraint(t5):
    experiment = InfillingTask().build_experiment(SENTENCES, None, InfillingConfig(encoder=t5, method="fixed"))
    assert len(experiment.scored_examples) == 36
    assert sorted([*experiment.scored_examples, *experiment.dataset.sentences]) == sorted(SENTENCES)
    with pytest.raises(fk.ForeknowError, match='method="base" has no constraint'):
        fk.compare("infill", SENTENCES, encoder=t5, method="base")


def test_files_and_invalid_inputs(model, t5, tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    expected = model.predict(["the cat ____, again"])
    assert model.predict(write_file("a.txt", "\nthe cat ____, again\n")) == expected
    assert model.predict(write_file("a.csv", "My list\nText;Template\nx;the cat ____, again\n")) == expected
    for call, message in [
        (lambda: model.predict(write_file("b.txt", "the ____\n\nthe cat\n")), r"b.txt, line 3: .* has no blank"),
        (lambda: model.predict(write_file("b.csv", "one,two\na ____,b\n")), "lacks the column 'template'"),
        (lambda: model.predict(["the ____"], explain=True), "does not support `explain`"),
        (lambda: model.evaluate(write_file("c.txt", "the ____ purrs\n")), "c.txt, line 1: this is a template"),
        (lambda: fk.train("infill", ["cat", ""], encoder=t5), "no sentence of two words"),
        (lambda: fk.train("infill", ["日本 です", "中文 很好"], encoder=t5), "does not cover"),
        (lambda: fk.train("infill", SENTENCES, dev=SENTENCES, encoder=t5), "is also in `dev`"),
        (lambda: fk.train("infill", SENTENCES, encoder=tmp_path), "Cannot load the T5 model"),
    ]:
        with pytest.raises(fk.ForeknowError, match=message):
            call()


def test_every_word_of_a_long_row_is_used(model):
    words = [f"w{index}" for index in range(500)]
    segments = [segment for segment, _ in read_segments([" ".join(words), "the cat ____ barks again"], None)]
    assert " ".join(segments).split() == [*words, "the", "cat", "barks", "again"]
    assert max(len(segment.split()) for segment in segments) <= 48
    result = model.evaluate([" ".join(SENTENCES), "cat", "日本 です"])
    assert (result["examples"], result["skipped"]) == (1, 2)
    objective = InfillingObjective(InfillingDataset(["a b"] * 100_000), InfillingConfig(holdout=0), 0)
    defaults = objective.choose_defaults()
    assert defaults.step_count * defaults.batch_size >= 100_000


def test_a_fill_that_reaches_the_stored_token_limit_is_an_abstention(t5, tmp_path):
    InfillingModel(InfillGenerator(t5, TokenLimits(max_fill_tokens=1))).save(tmp_path / "model")
    (result,) = fk.load(tmp_path / "model").predict(["the ____ purrs"])
    reason = "The model did not end blank 1 within the limit of 1 tokens."
    assert result == {"prediction": None, "probability": 0, "fills": [], "incomplete": True, "reason": reason}
    assert InfillingTask().format_prediction(result) == f"\tNo prediction. {reason}"


def test_a_prompt_has_the_context_on_both_sides(t5):
    (prompt,) = InfillGenerator(t5).build_prompts(Template.parse("cat " * 200 + "____" + " dog" * 200, ""))
    assert len(prompt.token_ids) == 402


def test_saving_preserves_predictions(model, tmp_path):
    model.save(tmp_path / "model")
    assert fk.load(tmp_path / "model").predict(["the ____ barks ____"]) == model.predict(["the ____ barks ____"])


def test_the_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    expected = json.loads((STORED_DIRECTORY / "format-1-infill.json").read_text())
    migrated = fk.load(STORED_DIRECTORY / "format-1-infill")
    migrated.save(tmp_path / "model")
    for model in (migrated, fk.load(tmp_path / "model")):
        assert model.generator.limits == (16, 64) and model.report["steps"] == 41
        for result, (sentence, probability) in zip(model.predict(list(expected)), expected.values(), strict=True):
            assert result["prediction"] == sentence and result["probability"] == pytest.approx(probability, 1e-3)
            assert InfillingTask().format_prediction(result) == f"{sentence}\t{probability:.3f}"


def test_on_reviews(data):
    model = fk.train("infill", data / "reviews/train.tsv.gz", epochs=0.001, batch_size=16, holdout=0)
    assert model.predict(["this is one of the best movies i have ____ seen ."])[0]["fills"] == ["ever"]
