"""Seeded random rule sets against enumeration, in values and gradients, on every back end."""

import math
import random

import pytest
import torch
from oracle import RELATIONS, draw_rules, enumerate_example

import foreknow as fk
from foreknow.errors import ContradictionError

FLAT = {"l": fk.Labels(["a", "b", "c", "d"]), "colour": fk.Classes(["red", "green", "blue"])}
FLAT |= {"first": fk.Classes(range(3)), "second": fk.Classes([1, 5])}
TAGS = {"tag": fk.Tags(["O", "B-X", "I-X"])}
JOINT = TAGS | {"colour": FLAT["colour"]}


def draw_color_atom(rng, is_soft):
    k = rng.randrange(3)
    return f'(colour = "{FLAT["colour"].names[k]}")', lambda y, x, positions: float(y["colour"] == k)


def draw_flat_atom(rng, is_soft):
    kind = rng.randrange(9 if is_soft else 8)
    k = rng.randrange(4)
    sign = rng.choice(list(RELATIONS))
    holds = RELATIONS[sign]

    def get_second_value(y):
        return (1, 5)[y["second"]]

    if kind < 3:
        return f"l.{'abcd'[k]}", lambda y, x, positions: y["l"][k]
    return [
        draw_color_atom(rng, is_soft),
        (f"( age {sign} {k})", lambda y, x, positions: float(holds(x["age"], k))),
        (
            f"(2 * (first + l.a) - second {sign} {k})",
            lambda y, x, positions: float(holds(2 * (y["first"] + y["l"][0]) - get_second_value(y), k)),
        ),
        (
            f"(first + second {sign} age + 2)",
            lambda y, x, positions: float(holds(y["first"] + get_second_value(y), x["age"] + 2)),
        ),
        (
            f"(first * age {sign} second * first)",
            lambda y, x, positions: float(holds(y["first"] * x["age"], get_second_value(y) * y["first"])),
        ),
        ("( chance )", lambda y, x, positions: x["chance"]),
    ][kind - 3]


def draw_position(rng, variables, offsets):
    """A position's text, and how to read a sequence there: None outside it."""
    if not variables:
        fixed = rng.choice([0, 1, -1])
        return str(fixed), lambda items, positions: items[fixed] if -len(items) <= fixed < len(items) else None
    variable_index = rng.randrange(len(variables))
    offset = rng.choice(offsets)
    text = variables[variable_index] + (f"{offset:+d}" if offset else "")
    return (
        text,
        lambda items, positions: (
            items[positions[variable_index] + offset] if 0 <= positions[variable_index] + offset < len(items) else None
        ),
    )


def build_tag_atom_sampler(variables, offsets, joint=False):
    def draw_atom(rng, is_soft):
        (first_position, read), (second_position, read_second) = (
            draw_position(rng, variables, offsets),
            draw_position(rng, variables, offsets),
        )
        k = rng.randrange(3)
        names = TAGS["tag"].names
        options = [
            (f'(tag[{first_position}] = "{names[k]}")', lambda y, x, positions: float(read(y["tag"], positions) == k)),
            (f'(tag[{first_position}] != "{names[k]}")', lambda y, x, positions: float(read(y["tag"], positions) != k)),
            (
                f'(tag[{first_position}] in ("B-X", "I-X"))',
                lambda y, x, positions: float(read(y["tag"], positions) in (1, 2)),
            ),
            (
                f"(tag[{first_position}] = tag[{second_position}])",
                lambda y, x, positions: float(
                    None is not read(y["tag"], positions) == read_second(y["tag"], positions)
                ),
            ),
            (
                f'(word[{first_position}] matches "^[a-z]")',
                lambda y, x, positions: float((read(x["word"], positions) or "").islower()),
            ),
            (
                f"(word[{first_position}] = tag[{second_position}])",
                lambda y, x, positions: float(
                    read(x["word"], positions) == "O" and read_second(y["tag"], positions) == 0
                ),
            ),
        ]
        if variables:
            options.append((f"(tag[i] = tag[i] and i < {k})", lambda y, x, positions: float(positions[0] < k)))
        return rng.choice(options + [draw_color_atom(rng, is_soft)] * 2 * joint)

    return draw_atom


KINDS = {
    "flat": (FLAT, {0: draw_flat_atom}),
    "chain": (TAGS, {1: build_tag_atom_sampler("i", [-1, 0, 0])}),
    "wide chain": (TAGS, {1: build_tag_atom_sampler("i", [-2, -1, 0, 1])}),
    "fixed positions": (TAGS, {0: build_tag_atom_sampler("", []), 1: build_tag_atom_sampler("i", [0, 1])}),
    "pairs": (TAGS, {2: build_tag_atom_sampler("ij", [0, 0, 1]), 1: build_tag_atom_sampler("i", [-1, 0])}),
    "joint": (JOINT, {1: build_tag_atom_sampler("i", [-1, 0], joint=True), 0: draw_color_atom}),
}


def draw_example(rng, outputs, scale):
    token_mask = torch.tensor([rng.random() < 0.7 for _ in range(4)])
    logits = {key: torch.randn(*[4] * (key == "tag"), len(o), dtype=torch.float64) for key, o in outputs.items()}
    for output_logits in logits.values() if scale > 100 else ():
        output_logits += scale * torch.randint(-1, 2, output_logits.shape)
        output_logits[..., 0] = -math.inf if rng.random() < 0.3 else output_logits[..., 0]
    words = [rng.choice(["the", "Rome", "O"]) for _ in token_mask]
    x = {"age": rng.choice([0, 1, 2, 3, None]), "chance": rng.choice([0.25, 0.9, 1, None]), "word": words}
    return logits, token_mask, x


def enumerate_masked_example(outputs, rules, logits, token_mask, x):
    logits = {key: output_logits.clone().requires_grad_() for key, output_logits in logits.items()}
    unmasked_logits = {
        key: output_logits[token_mask] if key == "tag" else output_logits for key, output_logits in logits.items()
    }
    x = x | {"word": [word for word, flag in zip(x["word"], token_mask) if flag]}
    return logits, *enumerate_example(outputs, rules, unmasked_logits, x)


def compute_gradients(value, logits):
    tensors = list(logits.values())
    return torch.autograd.grad(value + sum(t.clamp(0, 0).sum() * 0 for t in tensors), tensors, retain_graph=True)


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("kind", KINDS)
def test_random_rules_agree_with_enumeration(kind, scale, device):
    outputs, atoms = KINDS[kind]
    checked = 0
    for seed in range(20):
        rng = random.Random(f"{kind} {scale} {seed}")
        rules = draw_rules(rng, atoms, rng.randint(1, 4))
        text = "\n".join(rule.text for rule in rules)
        examples = [draw_example(rng, outputs, scale) for _ in range(4)]
        try:
            module = fk.Rules(text, outputs)
        except ContradictionError:
            for logits, _, x in examples[:2]:
                flat = {key: torch.zeros_like(output_logits) for key, output_logits in logits.items()}
                assert (
                    enumerate_masked_example(outputs, rules, flat, torch.arange(4) < rng.randint(1, 4), x)[3].max()
                    == -math.inf
                )
            continue
        possible = []
        for logits, token_mask, x in examples:
            arguments = {"mask": {"tag": token_mask} if "tag" in outputs else None, "inputs": x}
            flat = {key: torch.zeros_like(output_logits) for key, output_logits in logits.items()}
            if enumerate_masked_example(outputs, rules, flat, token_mask, x)[3].max() == -math.inf:
                with pytest.raises(ContradictionError):
                    module(logits, **arguments).mode  # noqa: B018
            elif enumerate_masked_example(outputs, rules, logits, token_mask, x)[3].max() == -math.inf:
                assert module(logits, **arguments).log_partition == -math.inf
            else:
                possible.append((logits, token_mask, x))
        if possible:
            assert_matches_enumeration(outputs, rules, module, possible, rng, device)
            checked += 1
    assert checked >= 8


def assert_matches_enumeration(outputs, rules, module, examples, rng, device):
    logits = {key: torch.stack([e[0][key] for e in examples]).to(device).requires_grad_() for key in outputs}
    mask = {"tag": torch.stack([token_mask for _, token_mask, _ in examples])} if "tag" in outputs else None
    q = module(logits, mask=mask, inputs={name: [x[name] for *_, x in examples] for name in examples[0][2]})
    marginals = q.marginals
    mode = q.mode
    sample = q.sample()
    log_prob = q.log_prob(sample)
    rules_text = "\n".join(rule.text for rule in rules)

    def assert_close(actual, expected):
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-7, rtol=1e-9, msg=lambda m: f"{m}\n{rules_text}")

    for row, (output_logits, token_mask, x) in enumerate(examples):
        leaves, ys, indicators, scores = enumerate_masked_example(outputs, rules, output_logits, token_mask, x)
        total = scores.logsumexp(0)
        weights = scores.softmax(0)

        def select_unmasked(values, key):
            return values[key][row].cpu()[token_mask if key == "tag" else ...]  # noqa: B023

        def find_world_index(values):
            world = {key: select_unmasked(values, key).long().tolist() for key in outputs}
            return ys.index({k: tuple(v) if isinstance(v, list) else v for k, v in world.items()})  # noqa: B023

        pairs = [(q.log_partition[row], total), (log_prob[row], scores[find_world_index(sample)] - total)]
        for key in outputs:
            expected = torch.tensordot(weights, indicators[key], 1)
            assert_close(select_unmasked(marginals, key), expected)
            probe = torch.randn_like(expected)
            pairs.append(((select_unmasked(marginals, key) * probe).sum(), (expected * probe).sum()))
        for actual, expected in [*pairs[:2], rng.choice(pairs[2:])]:
            assert_close(actual, expected)
            for actual_gradient, expected_gradient in zip(
                compute_gradients(actual, logits), compute_gradients(expected, leaves)
            ):
                assert_close(actual_gradient[row], expected_gradient)
        assert_close(scores[find_world_index(mode)], scores.max())
        if mask:
            assert (mode["tag"][row].cpu()[~token_mask] == -100).all()
            assert (marginals["tag"][row].cpu()[~token_mask] == 0).all()
