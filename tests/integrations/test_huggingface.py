import copy
import itertools

import numpy as np
import pytest
import torch
import transformers
from byte_level_encoder import save_byte_level_encoder
from samples import drop_columns, generate_reviews, generate_sentences
from tiny_jobs import run_distributed

import foreknow as fk
from foreknow.integrations.collating import WORD_INDICES_KEY
from foreknow.integrations.huggingface import RulesTrainer

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TRANSITION_RULE = 'forall i: tag[i] matches "^I-" -> type(tag[i-1]) = type(tag[i])\n'
PERIOD_RULE = 'forall i: word[i] = "." -> tag[i] = "O"\n'
TRUE_RULE = '?: forall i: word[i] matches "^[a-z]" -> tag[i] = "O"\n'
FALSE_RULE = '?: forall i: word[i] matches "^[A-Z]" -> tag[i] = "O"\n'
TRAINING_ARGUMENTS = {
    "max_steps": 1,
    "learning_rate": 0.1,
    "optim": "sgd",
    "max_grad_norm": 0,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}
KINDS = {
    "tags": (TAGS, TRANSITION_RULE + PERIOD_RULE, generate_sentences(8)),
    "classes": (["neg", "pos"], 'text matches "good" -> label = "pos"', generate_reviews(8)),
    "labels": (
        ["pos", "neg", "film"],
        "exactly 1 of (pos, neg)\npos -> film",
        [row | {"label": [row["label"], "film"]} for row in generate_reviews(8)],
    ),
}


@pytest.fixture(scope="module")
def tokenizer(encoder):
    return transformers.AutoTokenizer.from_pretrained(encoder, model_max_length=16)


@pytest.fixture
def make_trainer(encoder, tokenizer, tmp_path):
    def make_trainer(
        kind="tags", rules=None, rows=None, model=None, trainer_class=RulesTrainer, settings=(), **options
    ):
        names, default_rules, default_rows = KINDS[kind]
        auto = getattr(transformers, f"AutoModelFor{'Token' if kind == 'tags' else 'Sequence'}Classification")
        config = {"id2label": dict(enumerate(names)), "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        torch.manual_seed(0)
        problem_type = "multi_label_classification" if kind == "labels" else None
        model = model or auto.from_pretrained(encoder, problem_type=problem_type, **config)
        args = transformers.TrainingArguments(tmp_path, **TRAINING_ARGUMENTS | dict(settings))
        if trainer_class is not transformers.Trainer:
            options["rules"] = default_rules if rules is None else rules
        return trainer_class(model, args, train_dataset=rows or default_rows, processing_class=tokenizer, **options)

    return make_trainer


def train_weights(trainer):
    """Train, and return all parameters as one vector."""
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def tokenize_rows(tokenizer, rows, label_all_tokens=False, **options):
    """Tokenize words and align their labels, as in the Hugging Face tutorial."""
    result = []
    for row in rows:
        encoded = tokenizer(row["tokens"], is_split_into_words=True, truncation=True, **options)
        labels = [
            -100 if word is None or (word == last and not label_all_tokens) else TAGS.index(row["tags"][word])
            for last, word in itertools.pairwise([None, *encoded.word_ids()])
        ]
        result.append({**row, **encoded, "labels": labels})
    return result


@pytest.mark.parametrize("method", ["distil", "through"])
@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_equals_one_large_batch(make_trainer, kind, method):
    expected = train_weights(make_trainer(kind, method=method))
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    torch.testing.assert_close(
        train_weights(make_trainer(kind, method=method, settings=settings)), expected, atol=1e-6, rtol=0
    )
    assert (train_weights(make_trainer(kind, rules="")) - expected).abs().max() > 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
def test_two_processes_equal_one(make_trainer):
    settings = {"per_device_train_batch_size": 4}
    for weights in run_distributed(
        lambda: train_weights(
            make_trainer(rules=TRANSITION_RULE + PERIOD_RULE + TRUE_RULE, holdout=0, settings=settings)
        ).numpy()
    ):
        assert weights == pytest.approx(train_weights(make_trainer()).numpy(), abs=1e-6)


@pytest.mark.parametrize("label_all_tokens", [False, True])
def test_without_rules_it_is_the_base_trainer(make_trainer, tokenizer, label_all_tokens):
    rows = tokenize_rows(
        tokenizer, [*generate_sentences(7), {"tokens": ["Zed", "left"], "tags": ["B-PER", "O"]}], label_all_tokens
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    expected = train_weights(make_trainer(rows=rows, trainer_class=transformers.Trainer, data_collator=collator))
    torch.testing.assert_close(
        train_weights(make_trainer(rules="", rows=rows, data_collator=collator)), expected, atol=1e-6, rtol=0
    )


def test_every_form_of_data_gives_the_same_update(make_trainer, tokenizer):
    from datasets import Dataset

    raw_rows = [*generate_sentences(7), {"tokens": ["Zed", "met", "Xy", "."], "tags": ["B-PER", "O", "B-PER", "O"]}]
    tokenized_rows = tokenize_rows(tokenizer, raw_rows)
    expected = train_weights(make_trainer(rows=raw_rows))
    numbered = [{"tokens": row["tokens"], "ner_tags": list(map(TAGS.index, row["tags"]))} for row in raw_rows]
    forms = [
        {"rows": Dataset.from_list(numbered)},
        {"rows": Dataset.from_list(tokenized_rows).to_iterable_dataset()},
        {"rows": Dataset.from_list(tokenized_rows).with_format("torch")},
        {"rows": tokenized_rows, "settings": {"remove_unused_columns": False}},
        {
            "rows": tokenize_rows(tokenizer, raw_rows, padding="max_length"),
            "data_collator": transformers.default_data_collator,
        },
    ]
    for form in forms:
        torch.testing.assert_close(train_weights(make_trainer(**form)), expected, atol=1e-6, rtol=0)
    rows_without_words = drop_columns(tokenized_rows, "tokens", "tags")
    torch.testing.assert_close(
        train_weights(make_trainer(rules=TRANSITION_RULE, rows=rows_without_words)),
        train_weights(make_trainer(rules=TRANSITION_RULE, rows=raw_rows)),
    )
    with pytest.raises(fk.ForeknowError, match="'tokens', which the data lacks"):
        make_trainer(rows=rows_without_words).train()
    with pytest.raises(fk.ForeknowError, match="not those of the words"):
        make_trainer(rows=[row | {"tokens": ["Oslo"]} for row in tokenized_rows]).train()


def test_decoding_is_the_best_output_that_satisfies_the_rules(make_trainer, tokenizer):
    trainer = make_trainer()
    words = ["Zed", "met", "Xy", "."]
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    first = [encoded.word_to_tokens(index).start for index in range(4)]
    logits = trainer.model.eval()(**encoded).logits[0, first]
    allowed = [
        tags
        for tags in itertools.product(TAGS, repeat=4)
        if tags[3] == "O"
        and all(tag[0] != "I" or previous[1:] == tag[1:] for previous, tag in itertools.pairwise(("O", *tags)))
    ]
    best = list(max(allowed, key=lambda tags: logits[range(4), list(map(TAGS.index, tags))].sum()))
    assert best != [TAGS[index] for index in logits.argmax(1)]
    assert trainer.decode([words, ["Bob"]])[0] == best
    predicted = trainer.predict([{"tokens": words}]).predictions.argmax(-1)
    assert [TAGS[index] for index in predicted[0, first]] == best


def test_metrics_see_predictions_that_satisfy_the_rules(make_trainer):
    def count_violations(result):
        pos, neg, film = (result.predictions > 0).T
        return {"violations": int(((pos == neg) | (pos & ~film)).sum())}

    rows = KINDS["labels"][2]
    trainer = make_trainer("labels", compute_metrics=count_violations)
    assert trainer.evaluate(rows)["eval_violations"] == 0
    assert make_trainer("labels", "", compute_metrics=count_violations).evaluate(rows)["eval_violations"] > 0
    assert all(("pos" in labels) != ("neg" in labels) for labels in trainer.decode(["bad", "the film"]))


def test_a_rule_can_ask_for_the_models_belief(make_trainer):
    trainer = make_trainer("classes", '6: text like "{a} but {b}" -> label = label(b)')
    text_logits, clause_logits = torch.tensor(
        make_trainer("classes", "").predict([{"text": "bad but good"}, {"text": "good"}]).predictions
    )
    log_probs = trainer.predict([{"text": "bad but good"}]).predictions[0]
    assert np.exp(log_probs) == pytest.approx((text_logits + 6 * clause_logits.exp()).softmax(0), abs=1e-5)


def test_learned_confidences_and_word_lists_survive_saving(make_trainer, tmp_path):
    (tmp_path / "cities.txt").write_text("Oslo\n")
    listed = 'forall i: word[i] in file("cities.txt") -> tag[i] = "B-LOC"'
    (path := tmp_path / "my.rules").write_text(TRUE_RULE + FALSE_RULE + listed)
    trainer = make_trainer(rules=path, eval_dataset=generate_sentences(30, 1), method="through")
    trainer.train()
    assert trainer.rules.confidences[0] > 2 and trainer.rules.confidences[1] == 0
    trainer.save_model(tmp_path / "saved")
    path.unlink()
    (tmp_path / "cities.txt").unlink()
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "saved")
    restored = RulesTrainer(model, trainer.args, processing_class=trainer.processing_class)
    assert restored.rules.confidences == trainer.rules.confidences and restored.rules_loss.method == "through"
    assert restored.decode(generate_sentences(20, 2)) == trainer.decode(generate_sentences(20, 2))
    assert restored.decode([["Oslo"]]) == [["B-LOC"]]


def test_a_custom_loss_is_never_dropped_silently(make_trainer):
    class CustomLossTrainer(RulesTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    with pytest.raises(fk.ForeknowError, match="method='decode'"):
        make_trainer(trainer_class=CustomLossTrainer).train()
    with pytest.raises(fk.ForeknowError, match="method='decode'"):
        make_trainer(settings={"label_smoothing_factor": 0.1})
    trainer = make_trainer(trainer_class=CustomLossTrainer, method="decode")
    before = copy.deepcopy(trainer.model.classifier.weight)
    trainer.train()
    assert not trainer.model.classifier.weight.equal(before) and trainer.decode([["."]]) == [["O"]]


def test_string_keys_of_id2label_are_output_indices(make_trainer, encoder):
    names = [f"class{index}" for index in range(11)]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=11)
    model.config.id2label = {str(index): names[index] for index in reversed(range(11))}
    model.classifier.bias.data[3] = 100
    assert make_trainer("classes", "", model=model).decode(["good"]) == ["class3"]
    model.config.id2label = {1: "a", 2: "b"}
    with pytest.raises(fk.ForeknowError, match="keys of id2label must be 0 to 1"):
        make_trainer("classes", "", model=model)


def test_byte_level_tokenizers_keep_spaces_and_position_offsets(make_trainer, tmp_path):
    name = save_byte_level_encoder(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(TAGS)))
    trainer = RulesTrainer(model, make_trainer().args, processing_class=tokenizer, rules=PERIOD_RULE)
    batch = trainer.data_collator([{"tokens": ["Ann", "left", "Oslo"]}])
    assert tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True) == " Ann left Oslo"
    assert trainer.decode([["."] * 100]) == [["O"] * 100]
    assert tokenizer.add_prefix_space is False


@pytest.mark.parametrize("method", ["distil", "decode"])
def test_600_words_are_trained_on_scored_and_decoded(make_trainer, method):
    row = {"tokens": ["the"] * 598 + ["Oslo", "."], "tags": ["O"] * 598 + ["B-LOC", "O"]}
    relabelled = row | {"tags": ["O"] * 600}
    trainer = make_trainer(rows=[row], method=method)
    assert (train_weights(trainer) - train_weights(make_trainer(rows=[relabelled], method=method))).abs().max() > 1e-5
    assert (trainer.predict([row]).label_ids != -100).sum() == 600
    long_tags, short_tags = trainer.decode([row, ["Bob", "."]])
    assert len(long_tags) == 600 and long_tags[-1] == "O" and [short_tags] == trainer.decode([["Bob", "."]])
    assert "forward" not in vars(trainer.model)


@pytest.mark.parametrize("kind", ["tags", "classes"])
def test_windows_give_the_logits_of_the_text_that_they_cover(make_trainer, tokenizer, kind):
    trainer = make_trainer(kind, "")
    words = ["good", "film", "bad", "the"] * 5
    inputs = tokenizer([" ".join(words[:14]), " ".join(words[6:])], return_tensors="pt")
    first, second = trainer.model.eval()(**inputs).logits.detach()
    logits = torch.tensor(trainer.predict([{"tokens": words, "text": " ".join(words)}]).predictions[0])
    expected = torch.cat([first[1:11], second[5:15]]) if kind == "tags" else (first + second) / 2
    torch.testing.assert_close(logits[1:-1] if kind == "tags" else logits, expected.log_softmax(-1))


@pytest.mark.parametrize("kind", ["tags", "classes"])
def test_recomputing_windows_gives_the_same_update(make_trainer, monkeypatch, kind):
    rows = [{"tokens": ["Bob", "met"] * 20, "tags": ["B-PER", "O"] * 20}, {"text": "bad film " * 20, "label": "neg"}]
    expected = train_weights(make_trainer(kind, rows=[rows[kind == "classes"]]))
    monkeypatch.setattr("foreknow.integrations.windowing.MAX_RETAINED_TOKENS", 0)
    monkeypatch.setattr("foreknow.integrations.windowing.TOKENS_PER_PASS", 16)
    torch.testing.assert_close(train_weights(make_trainer(kind, rows=[rows[kind == "classes"]])), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
def test_two_processes_with_different_window_counts_equal_one(make_trainer, monkeypatch):
    monkeypatch.setattr("foreknow.integrations.windowing.MAX_RETAINED_TOKENS", 0)
    monkeypatch.setattr("foreknow.integrations.windowing.TOKENS_PER_PASS", 16)
    rows = [{"tokens": ["Bob", "met"] * count, "tags": ["B-PER", "O"] * count} for count in (2, 30)]
    for weights in run_distributed(
        lambda: train_weights(make_trainer(rows=rows, settings={"per_device_train_batch_size": 1})).numpy()
    ):
        assert weights == pytest.approx(train_weights(make_trainer(rows=rows)).numpy(), abs=1e-6)


def test_decode_tags_invisible_and_truncated_words(make_trainer, tokenizer):
    trainer = make_trainer(
        rules='forall i: word[i] != "the" -> tag[i] = "B-LOC"\nforall i: word[i] = "the" -> tag[i] = "O"'
    )
    row = {"tokens": ["\u200b", "\u200d", *["the"] * 20, "Oslo"], "tags": ["B-LOC"] * 2 + ["O"] * 20 + ["B-LOC"]}
    assert (trainer.data_collator([row])[WORD_INDICES_KEY] >= 0).sum() == 23
    assert trainer.decode([row, []]) == [row["tags"], []]
    assert trainer.decode(tokenize_rows(tokenizer, [row])) == [row["tags"]]


def test_an_overlong_pair_of_texts_is_refused(make_trainer, tokenizer):
    with pytest.raises(fk.ForeknowError, match="A pair of texts has 23 tokens"):
        make_trainer("classes", "").decode([dict(tokenizer("good " * 10, "bad " * 10))])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("task_type", ["TOKEN_CLS", None])
def test_a_peft_adapter_keeps_rules_confidences_and_labels(make_trainer, encoder, tmp_path, task_type):
    import peft

    auto = transformers.AutoModelForTokenClassification
    config = peft.LoraConfig(task_type=task_type, target_modules=["query"], modules_to_save=["classifier"])
    model = peft.get_peft_model(make_trainer().model, config)
    trainer = make_trainer(
        rules=TRANSITION_RULE + TRUE_RULE + FALSE_RULE, model=model, eval_dataset=generate_sentences(30, 1)
    )
    trainer.train()
    assert trainer.rules.confidences[1] > 2
    trainer.save_model(adapter := str(tmp_path / "adapter"))
    rows = [*generate_sentences(5, 2), ["Bob", "met"] * 20]
    for loaded in (
        peft.PeftModel.from_pretrained(auto.from_pretrained(encoder, num_labels=5), adapter),
        (peft.AutoPeftModelForTokenClassification if task_type else peft.AutoPeftModel).from_pretrained(
            adapter, num_labels=5
        ),
        auto.from_pretrained(adapter, num_labels=5),
    ):
        restored = RulesTrainer(loaded, trainer.args, processing_class=trainer.processing_class)
        assert restored.rules.confidences == trainer.rules.confidences
        assert restored.decode(rows) == trainer.decode(rows)
    base = auto.from_pretrained(encoder, id2label=dict(enumerate(TAGS[::-1])))
    with pytest.raises(fk.ForeknowError, match="adapter was trained with the labels"):
        RulesTrainer(peft.PeftModel.from_pretrained(base, adapter), trainer.args)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    restored = RulesTrainer(auto.from_pretrained(tmp_path / "merged"), trainer.args)
    assert restored.rules.confidences == trainer.rules.confidences


def test_confidences_are_fitted_without_eval_dataset_and_in_checkpoints(make_trainer, tmp_path):
    rows = generate_sentences(100)
    trainer = make_trainer(
        rules=TRUE_RULE + FALSE_RULE, rows=rows, settings={"save_strategy": "steps", "save_steps": 1}
    )
    with pytest.raises(fk.ForeknowError, match="have not been fitted"):
        trainer.decode([["Bob"]])
    trainer.train()
    assert trainer.rules.confidences[0] > 2 and trainer.rules.confidences[1] == 0 and trainer.train_dataset is rows
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "checkpoint-1")
    assert RulesTrainer(model, trainer.args).rules.confidences == trainer.rules.confidences
