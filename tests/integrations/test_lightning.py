import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import foreknow as fk
from foreknow.integrations.lightning import LearnConfidences, RulesLoss

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
QUIET_OPTIONS = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}
KINDS = {
    "classes": (fk.Classes(["A", "B", "C"]), 'age > 0 -> label != "C"'),
    "labels": (fk.Labels(["dog", "cat", "animal"]), "dog -> animal"),
    "tags": (fk.Tags(["O", "B-X", "I-X"]), 'forall i: tag[i] = "I-X" -> tag[i-1] != "O"'),
}


class Module(lightning.LightningModule):
    def __init__(self, kind, rules=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.network = torch.nn.Linear(4, 3)
        self.loss = RulesLoss(KINDS[kind][1] if rules is None else rules, KINDS[kind][0])

    def training_step(self, batch):
        return self.loss(self.network(batch["x"]), batch["y"], inputs=batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def generate_examples(kind, count):
    for index in range(count):
        targets = {
            "classes": 2 * (index % 2),
            "labels": torch.tensor([index % 2, index % 3 == 0, 1.0]),
            "tags": torch.tensor([1, 2, 0, 1, 2]).masked_fill(torch.arange(5) > index % 5, -100),
        }
        input_shape = (5, 4) if kind == "tags" else (4,)
        yield {"x": torch.randn(input_shape), "y": targets[kind], "age": 1 - index % 2}


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_equals_one_large_batch(kind):
    rows = list(generate_examples(kind, 12))

    def train_weights(batch_size, rules=None):
        trainer = lightning.Trainer(
            max_epochs=2, accumulate_grad_batches=12 // batch_size, enable_checkpointing=False, **QUIET_OPTIONS
        )
        trainer.fit(module := Module(kind, rules), DataLoader(rows, batch_size))
        return module.network.weight

    torch.testing.assert_close(train_weights(3), train_weights(12), atol=1e-6, rtol=0)
    assert (train_weights(12) - train_weights(12, "")).abs().max() > 1e-4


def test_without_rules_it_is_cross_entropy():
    logits = torch.randn(6, 3)
    y = torch.tensor([0, 1, 2, 2, 1, 0])
    torch.testing.assert_close(RulesLoss("", KINDS["classes"][0])(logits, y), torch.nn.CrossEntropyLoss()(logits, y))
    y = (torch.rand(6, 3) < 0.5).float()
    torch.testing.assert_close(RulesLoss("", KINDS["labels"][0])(logits, y), torch.nn.BCEWithLogitsLoss()(logits, y))


def test_learned_confidences_survive_a_checkpoint(tmp_path):
    module = Module("classes", '?: age > 0 -> label != "C"\n?: age > 0 -> label = "B"')
    loader = DataLoader(list(generate_examples("classes", 60)), 20)
    with pytest.raises(fk.ForeknowError, match="not been fitted"):
        module.loss.decode(torch.zeros(1, 3), inputs={"age": [1]})
    options = {"max_epochs": 1, "default_root_dir": tmp_path, "precision": "bf16-mixed"}
    trainer = lightning.Trainer(callbacks=[LearnConfidences()], **options, **QUIET_OPTIONS)
    trainer.fit(module, loader, loader)
    learned = module.loss.rules.confidences
    assert learned[0] > 2 and learned[1] == 0
    trainer.validate(module, DataLoader(list(generate_examples("classes", 2))), verbose=False)
    restored = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert restored.loss.rules.confidences == module.loss.rules.confidences == learned
    assert restored.loss.decode(torch.tensor([[0, -1, 1.5]] * 2), inputs={"age": [1, 0]}).tolist() == [0, 2]


def test_ignored_targets_do_not_count_towards_the_mean():
    logits = torch.randn(4, 3)
    y = torch.tensor([0, -100, 2, -100])
    torch.testing.assert_close(RulesLoss("", KINDS["classes"][0])(logits, y), torch.nn.CrossEntropyLoss()(logits, y))


def test_confidences_represent_all_of_a_sorted_validation_set():
    """The rule is vacuous on the first 1,200 examples."""
    module = Module("classes", '?: age > 0 -> label != "C"')
    rows = sorted(generate_examples("classes", 2400), key=lambda row: row["age"])
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[LearnConfidences()], enable_checkpointing=False, **QUIET_OPTIONS
    )
    trainer.fit(module, DataLoader(rows[:2]), DataLoader(rows, 200))
    assert module.loss.rules.confidences[0] > 2


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize("has_loader", [False, True])
def test_fit_is_refused_if_no_validation_reaches_the_loss(has_loader):
    module = Module("classes", '?: age > 0 -> label != "C"')
    module.validation_step = lambda batch: None
    loader = DataLoader(list(generate_examples("classes", 2)))
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[LearnConfidences()], enable_checkpointing=False, **QUIET_OPTIONS
    )
    with pytest.raises(fk.ForeknowError, match="must call the RulesLoss" if has_loader else "validation is disabled"):
        trainer.fit(module, loader, loader if has_loader else None)


def test_distillation_weights_imitation_by_a_quarter():
    """Under `dog -> animal`, the teacher's marginals have a closed form."""
    logits = torch.tensor([[1.0, 0.0, -1.0]])
    y = torch.tensor([[1.0, 0.0, 1.0]])
    dog, _, animal = logits[0].exp()
    partition = 1 + animal + dog * animal
    marginals = torch.tensor([[dog * animal / partition, 0.5, (animal + dog * animal) / partition]])
    expected = torch.nn.BCEWithLogitsLoss()(logits, 0.75 * y + 0.25 * marginals)
    torch.testing.assert_close(RulesLoss(KINDS["labels"][1], KINDS["labels"][0])(logits, y), expected)


def test_logits_of_the_wrong_width_are_refused_without_hard_rules():
    with pytest.raises(fk.ForeknowError, match="logits"):
        RulesLoss("", KINDS["classes"][0])(torch.zeros(2, 4), torch.tensor([0, 1]))
