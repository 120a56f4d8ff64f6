"""Reproduces the tables of Hu et al. 2016 with the paper's architectures: base network, student and teacher.

The word vectors are MiniLM's subword embeddings, in place of word2vec and GloVe. The student is trained on
(1 − π)·CE(y, p) + π·CE(q, p) with the paper's schedules, and the teacher is the student constrained by the rules.
The weights of the epoch with the best dev score are evaluated.
"""

import argparse
import copy
from functools import cache

import numpy as np
import torch
from common import (
    EXAMPLES_DIRECTORY,
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    print_table_row,
)
from full_size import read_sst2
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import foreknow as fk
from foreknow.constraints.prior import Prior
from foreknow.io.conll import read_conll
from foreknow.nn.base import Dropout
from foreknow.nn.encoder import DEFAULT_ENCODER, TextEncoder
from foreknow.runtime.devices import use_mixed_precision
from foreknow.tasks.supervised.rule_inputs import build_rule_arguments, iterate_chunks, pad_targets
from foreknow.tasks.tagging.schema import TagSchema
from foreknow.training.batches import iterate_shuffled_batches

WORD_VECTOR_SIZE = 384
BATCH_SIZE = 50
TOKENS_PER_BATCH = 700
"""The approximate token count of a CoNLL batch, which normalizes the summed loss."""
MAX_WORD_BYTES = 16


@cache
def load_encoder():
    return TextEncoder(DEFAULT_ENCODER)


@cache
def tokenize(text):
    return torch.tensor(load_encoder().tokenize_to_lists([text])[0])


def compute_word_vectors():
    """Return the encoder's subword embeddings, standardized."""
    table = load_encoder().model.get_input_embeddings().weight
    return (table - table.mean(0)) / table.std()


class SentenceCNN(nn.Module):
    """Kim 2014: 100 filters each of widths 3, 4 and 5, max over time, dropout 0.5; word vectors are tuned."""

    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding.from_pretrained(
            0.25 * compute_word_vectors(), freeze=False, sparse=True, padding_idx=0
        )
        self.word_embeddings.weight.data[0] = 0
        self.filters = nn.ModuleList(nn.Linear(WORD_VECTOR_SIZE * width, 100) for width in (3, 4, 5))
        self.head = nn.Sequential(Dropout(0.5), nn.Linear(300, 2))

    def forward(self, texts):
        words = self.word_embeddings(
            nn.functional.pad(pad_sequence([tokenize(text) for text in texts], batch_first=True), (4, 4))
        )
        with use_mixed_precision(words.device, True):
            words = words.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else words
            windows = torch.cat([words[:, offset : words.shape[1] - 4 + offset] for offset in range(5)], dim=-1)
            pooled = [layer(windows[..., : layer.in_features]).max(1).values.relu() for layer in self.filters]
        return self.head(torch.cat(pooled, dim=1).float())


class BiLSTMTagger(nn.Module):
    """Chiu and Nichols 2016, as the paper uses it: word vectors, a character CNN and letter case into a BiLSTM."""

    def __init__(self, tag_count):
        super().__init__()
        self.register_buffer("word_vectors", 0.5 * compute_word_vectors(), persistent=False)
        self.character_embeddings = nn.Embedding(256, 25, padding_idx=0)
        self.character_convolution = nn.Conv1d(25, 50, 3, padding=1)
        self.lstms = nn.ModuleList(nn.LSTM(WORD_VECTOR_SIZE + 50 + 4, 200, batch_first=True) for _ in range(2))
        self.dropout = Dropout(0.4)
        self.head = nn.Linear(400, tag_count)

    def forward(self, sentences):
        word_ids = {
            word: word_id for word_id, word in enumerate(dict.fromkeys(word for words in sentences for word in words))
        }
        subword_ids = [tokenize(word) for word in word_ids]
        word_features = nn.functional.embedding_bag(
            torch.cat(subword_ids), self.word_vectors, torch.tensor(np.cumsum([0, *map(len, subword_ids[:-1])]))
        )
        character_ids = torch.tensor(
            [list(word.encode()[:MAX_WORD_BYTES].ljust(MAX_WORD_BYTES, b"\0")) for word in word_ids]
        )
        character_vectors = self.character_embeddings(character_ids).transpose(1, 2)
        character_features = self.character_convolution(character_vectors).max(2).values
        case_flags = [[word.islower(), word.istitle(), word.isupper(), word[0].isdigit()] for word in word_ids]
        features = torch.cat([word_features, character_features, torch.tensor(case_flags) * 2.0], dim=1)
        token_word_ids = pad_sequence(
            [torch.tensor([word_ids[word] for word in words]) for words in sentences], batch_first=True
        )
        words = self.dropout(nn.functional.embedding(token_word_ids, features))
        sentence_count, max_length = token_word_ids.shape
        lengths = torch.tensor(list(map(len, sentences)))
        # Indices into the flattened batch that reverse each sentence and leave its padding at the end.
        reverse_indices = (lengths[:, None] - 1 - torch.arange(max_length)) % max_length
        reverse_indices = reverse_indices + max_length * torch.arange(sentence_count)[:, None]
        with use_mixed_precision(words.device, True):
            forward_states = self.lstms[0](words)[0]
            backward_states = self.lstms[1](nn.functional.embedding(reverse_indices, words.flatten(0, 1)))[0]
        backward_states = nn.functional.embedding(reverse_indices, backward_states.flatten(0, 1))
        return self.head(self.dropout(torch.cat([forward_states, backward_states], dim=2).float()))


def train_network(network, lengths, compute_loss, compute_dev_score, epochs, seed, learning_rate):
    """Train with Adam on `compute_loss(indices, fractional_epoch)`, and restore the weights of the best epoch."""
    sparse_parameters = [module.weight for module in network.modules() if getattr(module, "sparse", False)]
    dense_parameters = [
        parameter for parameter in network.parameters() if all(parameter is not other for other in sparse_parameters)
    ]
    optimizers = [
        torch.optim.Adam(dense_parameters, learning_rate, fused=True),
        *([torch.optim.SparseAdam(sparse_parameters, learning_rate)] if sparse_parameters else []),
    ]
    batches = iterate_shuffled_batches(lengths, BATCH_SIZE, np.random.default_rng(seed))
    steps_per_epoch = len(lengths) // BATCH_SIZE
    best_score = -1
    best_weights = None
    for epoch in range(epochs):
        network.train()
        for step in range(steps_per_epoch):
            network.zero_grad()
            fractional_epoch = epoch + step / steps_per_epoch
            compute_loss(next(batches), fractional_epoch).backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - fractional_epoch / epochs))
                optimizer.step()
        network.eval()
        with torch.no_grad():
            dev_score = compute_dev_score()
        if dev_score > best_score:
            best_score = dev_score
            best_weights = copy.deepcopy(network.state_dict())
    network.load_state_dict(best_weights)


def run_sst2(seed, use_distillation, split):
    rules = fk.Rules(EXAMPLES_DIRECTORY / "but.rules", fk.Classes(["0", "1"]))
    texts = {}
    labels = {}
    for split_name in ("train", "dev", split):
        examples = read_sst2(split_name)
        texts[split_name] = get_column(examples, "text")
        labels[split_name] = torch.tensor([int(example["label"]) for example in examples])
    torch.manual_seed(seed)
    network = SentenceCNN()

    def build_teacher(batch):
        return rules(network(batch), inputs={"text": batch}, model=network)

    def compute_loss(indices, epoch):
        batch = [texts["train"][index] for index in indices]
        y = labels["train"][indices]
        return (
            fk.distillation_loss(build_teacher(batch), y, 1 - 0.95**epoch)
            if use_distillation
            else nn.functional.cross_entropy(network(batch), y)
        )

    def mark_correct(split_name, predicted):
        return (predicted == labels[split_name]).float()

    train_network(
        network,
        [len(tokenize(text)) for text in texts["train"]],
        compute_loss,
        lambda: mark_correct("dev", network(texts["dev"]).argmax(1)).mean(),
        epochs=4,
        seed=seed,
        learning_rate=1e-3,
    )
    contains_but = torch.tensor([" but " in text for text in texts[split]])
    with torch.no_grad():
        results = {
            "network": mark_correct(split, network(texts[split]).argmax(1)),
            "teacher": mark_correct(split, build_teacher(texts[split]).mode),
        }
    return {
        key + suffix: value[indices].mean().item()
        for key, value in results.items()
        for suffix, indices in (("", ...), (" but", contains_but))
    }


def run_conll2003(seed, use_distillation, split):
    files = {"train": "eng.train.gz", "dev": "eng.testa.gz", "test": "eng.testb.gz"}
    examples = {
        split_name: list(read_conll(get_dataset_directory("conll2003") / files[split_name]))
        for split_name in ("train", "dev", split)
    }
    schema = TagSchema(
        names=["O", *(f"{prefix}-{entity_type}" for entity_type in ("LOC", "MISC", "ORG", "PER") for prefix in "BI")],
        label_columns=[],
        input_names=[],
        scheme="IOB1",
    )
    transitions = fk.Rules(EXAMPLES_DIRECTORY / "transitions.rules", schema.outputs)
    all_rules = fk.Rules(
        (EXAMPLES_DIRECTORY / "transitions.rules").read_text() + (EXAMPLES_DIRECTORY / "lists.rules").read_text(),
        schema.outputs,
    )
    targets = [schema.encode_target(example) for example in examples["train"]]
    torch.manual_seed(seed)
    network = BiLSTMTagger(len(schema.names))

    def compute_loss(indices, epoch):
        logits = network([examples["train"][index].values["tokens"] for index in indices])
        y = torch.tensor(pad_targets([targets[index] for index in indices]))
        if use_distillation:
            imitation = min(0.9, 1 - 0.9**epoch)
            return fk.distillation_loss(transitions(logits, y >= 0), y, imitation, "sum") / TOKENS_PER_BATCH
        return -Prior(schema.outputs, logits).log_prob(y)[0].sum() / TOKENS_PER_BATCH

    def compute_f1(split_name, *rule_sets):
        totals = np.zeros((len(rule_sets), 3))
        for chunk in iterate_chunks(all_rules, examples[split_name]):
            order = np.argsort([len(example.values["tokens"]) for example in chunk])
            rows = [
                sentence_logits
                for batch_indices in np.array_split(order, 8)
                for sentence_logits in network([chunk[index].values["tokens"] for index in batch_indices])
            ]
            logits = pad_sequence([rows[index] for index in np.argsort(order)], batch_first=True)
            for total, rules in zip(totals, rule_sets):
                modes = rules(logits, **build_rule_arguments(schema, rules, chunk)).mode.numpy()
                total += np.sum(
                    [schema.count_matches(example, schema.decode_mode(mode)) for example, mode in zip(chunk, modes)],
                    axis=0,
                )
        return (2 * totals[:, 0] / totals[:, 1:].sum(1)).tolist()

    no_rules = fk.Rules("", schema.outputs)
    train_network(
        network,
        list(map(len, targets)),
        compute_loss,
        lambda: compute_f1("dev", no_rules)[0],
        epochs=8,
        seed=seed,
        learning_rate=4e-3,
    )
    with torch.no_grad():
        return dict(zip(("network", "transitions", "teacher"), compute_f1(split, no_rules, transitions, all_rules)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["sst2", "conll2003"])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    run = {"sst2": run_sst2, "conll2003": run_conll2003}[args.set]
    base, student = (
        [
            load_or_compute(
                f"paper-{args.set}-{args.split}-{use_distillation}-{seed}",
                lambda: run(seed, use_distillation, args.split),
            )
            for seed in range(args.seeds)
        ]
        for use_distillation in (False, True)
    )
    print_table_row("Rows", "Base", "Student", "Teacher", "Student minus base", "Teacher minus base")
    for suffix in ("", " but") if args.set == "sst2" else ("",):
        network = "network" + suffix
        teacher = "teacher" + suffix
        scores = (get_column(base, network), get_column(student, network), get_column(student, teacher))
        print_table_row(
            args.set + suffix,
            *map(
                format_confidence_interval,
                (
                    *scores,
                    compute_paired_differences(student, network, base),
                    compute_paired_differences(student, teacher, base, network),
                ),
            ),
        )
    if args.set == "conll2003":
        print_table_row(
            "Gain of the list rule",
            format_confidence_interval(compute_paired_differences(student, "teacher", student, "transitions")),
        )
