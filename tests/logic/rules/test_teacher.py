"""Edge cases of the public call: precision, shapes, empty input, samples, and torch's own machinery."""

import copy
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foreknow as fk

LABELS = fk.Labels(["dog", "cat", "animal"])
ANIMALS = "dog -> animal\nnot (dog and cat)\n?: cat -> animal"
TAGS = fk.Tags(["O", "B-X", "I-X"])
BIO = 'forall i: tag[i] = "I-X" -> tag[i-1] in ("B-X", "I-X")\n?: forall i: tag[i] = "B-X" -> tag[i+1] = "I-X"'
PAIRS = 'forall i, j: tag[i] = "B-X" and tag[j] = "B-X" -> i = j'
CASES = {
    "labels": (ANIMALS, LABELS, (3,)),
    "classes": ('label != "c"\n?: label = "a"', fk.Classes(["a", "b", "c"]), (3,)),
    "chain": (BIO, TAGS, (4, 3)),
    "unrolled": (f"{BIO}\n{PAIRS}", TAGS, (4, 3)),
}


@pytest.fixture(params=CASES)
def case(request, device):
    text, outputs, shape = CASES[request.param]
    return fk.Rules(text, outputs).to(device), shape


def test_first_and_second_derivatives_pass_gradcheck(case, device):
    rules, shape = case
    logits = torch.randn(2, *shape, dtype=torch.float64, device=device, requires_grad=True)
    raw = torch.tensor([0.3], dtype=torch.float64, device=device, requires_grad=True)
    y = rules(logits).sample()

    def compute_results(logits, raw):
        q = torch.func.functional_call(rules, {"raw_confidences": raw}, logits)
        return q.log_partition, q.marginals, q.log_prob(y)

    assert torch.autograd.gradcheck(compute_results, (logits, raw), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *inputs: compute_results(*inputs)[0], (logits, raw), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale", [3, 1e4])
def test_low_precision_logits_are_computed_in_full(case, device, dtype, scale):
    rules, shape = case
    logits = (scale * torch.randn(20, *shape, device=device)).to(dtype).requires_grad_()
    float64_logits = logits.detach().double().requires_grad_()
    q = rules(logits)
    exact = rules(float64_logits)
    assert q.log_partition.dtype == q.marginals.dtype == torch.float32
    torch.testing.assert_close(q.log_partition, exact.log_partition.float())
    torch.testing.assert_close(q.marginals, exact.marginals.float())
    assert torch.equal(q.mode, exact.mode)
    (q.log_partition.sum() + exact.log_partition.sum()).backward()
    torch.testing.assert_close(logits.grad, float64_logits.grad.to(dtype))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3), (2, 0)])
def test_any_leading_axes(case, device, batch):
    rules, shape = case
    logits = torch.randn(*batch, *shape, device=device, requires_grad=True)
    q = rules(logits)
    assert q.log_partition.shape == q.log_prob(q.mode).shape == batch
    assert q.marginals.shape == logits.shape
    assert q.mode.shape == (logits.shape if rules.outputs is LABELS else logits.shape[:-1])
    assert q.sample((5,)).shape == (5, *q.mode.shape)
    assert q.log_prob(q.sample((5,))).shape == (5, *batch)
    assert len(q.explain()) == math.prod(batch)
    q.log_partition.sum().backward()
    assert logits.grad.shape == logits.shape


@pytest.mark.parametrize("text", [BIO, PAIRS, 'forall i: word[i] = "a" -> tag[i] = tag[i+1]'])
def test_empty_and_wholly_masked_sequences(text, device):
    rules = fk.Rules(text, TAGS).to(device)
    q = rules(torch.zeros(2, 0, 3, device=device), inputs={"word": [[], []]})
    assert q.log_partition.tolist() == [0, 0] and q.mode.shape == (2, 0)
    logits = torch.full((2, 3, 3), math.nan, device=device, requires_grad=True)
    q = rules(logits, mask=torch.zeros(2, 3, dtype=torch.bool), inputs={"word": [[], ["a"] * 3]})
    assert q.log_partition.tolist() == [0, 0] and (q.mode == -100).all() and (q.marginals == 0).all()
    q.log_partition.sum().backward()
    assert (logits.grad == 0).all()


def test_samples_follow_the_distribution(case, device):
    rules, shape = case
    q = rules(torch.randn(*shape, device=device))
    samples = q.sample(4000)
    counts = Counter(str(sample.tolist()) for sample in samples)
    probabilities = {str(y.tolist()): p for y, p in zip(samples, q.log_prob(samples).exp().tolist())}
    assert min(probabilities.values()) > 0 and sum(probabilities.values()) > 0.99
    assert all(abs(counts[y] / 4000 - p) < 4.5 * math.sqrt(p / 4000) + 1e-3 for y, p in probabilities.items())


def test_ties_still_give_one_allowed_mode(case, device):
    rules, shape = case
    q = rules(torch.zeros(*shape, device=device))
    assert q.log_prob(q.mode) > -math.inf


def test_unknown_targets_are_summed_over(device):
    q = fk.Rules(ANIMALS, LABELS).to(device)(torch.randn(3, device=device))
    torch.testing.assert_close(q.log_prob([-100, 1, -100]).exp(), q.marginals[1])
    assert q.log_prob([1, 0, 0]) == -math.inf


def test_infinite_logits_that_exclude_every_assignment(device):
    logits = torch.tensor([[math.inf, 0, -math.inf], [0, 0, 0]], device=device, requires_grad=True)
    q = fk.Rules("dog -> animal", LABELS)(logits)
    torch.testing.assert_close(q.log_partition.cpu(), torch.tensor([-math.inf, math.log(0.75)]))
    q.log_partition.sum().backward()
    assert logits.grad.isfinite().all()
    with pytest.raises(fk.ForeknowError, match="example 0: the logits hold NaN, or infinities"):
        q.mode  # noqa: B018


def test_nan_is_never_hidden(case, device):
    rules, shape = case
    logits = torch.randn(2, *shape, device=device)
    logits[1].view(-1)[1] = math.nan
    assert rules(logits).log_partition.isnan().tolist() == [False, True]
    with pytest.raises(fk.ForeknowError, match="example 1"):
        rules(logits).mode  # noqa: B018


def test_a_long_sequence_neither_underflows_nor_drifts():
    """On uniform logits, the allowed sequences are counted by every other Fibonacci number."""
    rules = fk.Rules(BIO.split("\n")[0], TAGS)
    counts = (1, 1)
    for _ in range(2 * 5000 - 1):
        counts = (counts[1], sum(counts))
    total = rules(torch.zeros(5000, 3, dtype=torch.float64)).log_partition.item()
    assert total == pytest.approx(math.log(counts[1]) - 5000 * math.log(3), rel=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.Rules("", LABELS)(torch.zeros(2, 4)), r"with 3 labels, not \(2, 4\)"),
        (lambda: fk.Rules("", TAGS)(torch.zeros(3)), r"\(\.\.\., tokens, tags\)"),
        (lambda: fk.Rules("", LABELS)(torch.zeros(3, dtype=torch.long)), "tensor of floats"),
        (lambda: fk.Rules("", TAGS)(torch.zeros(2, 4, 3), mask=torch.ones(2, 5)), r"mask must have shape \(2, 4\)"),
        (lambda: fk.Rules("", LABELS)(torch.zeros(2, 3), mask=torch.ones(2, 3)), "tokens of Tags"),
        (lambda: fk.Rules("", {"a": LABELS})(torch.zeros(3)), "a dict with the keys"),
        (
            lambda: fk.Rules("", {"a": LABELS, "b": LABELS})({"a": torch.zeros(2, 3), "b": torch.zeros(3, 3)}),
            "same leading",
        ),
        (lambda: fk.Rules("", LABELS)(torch.zeros(2, 3)).log_prob(torch.zeros(3)), "y must have shape"),
        (lambda: fk.Rules("", TAGS)(torch.zeros(2, 3)).log_prob([0, 3]), "holds 3; use 0 to 2"),
        (
            lambda: fk.Rules("age > 1 -> dog", LABELS)(torch.zeros(2, 3), inputs={"age": [1]}),
            "one entry for each example",
        ),
        (
            lambda: fk.Rules('forall i: word[i] = "a" -> tag[i] = "O"', TAGS)(
                torch.zeros(2, 3), inputs={"word": ["a"]}
            ),
            "has 1 values",
        ),
        (lambda: fk.Labels(["a", "a"]), "repeated names"),
    ],
)
def test_wrong_shapes_raise(call, message):
    with pytest.raises(fk.ForeknowError, match=message):
        call()


def test_inference_mode_copies_and_threads(case, device):
    rules, shape = case
    logits = torch.randn(40, *shape, device=device)
    expected = rules(logits).marginals
    with torch.inference_mode():
        q = copy.deepcopy(rules)(logits.clone())
        torch.testing.assert_close(q.marginals, expected)
        assert q.log_prob(q.sample()).isfinite().all()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: rules(logits).marginals, range(8)):
            torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore")
def test_under_torch_compile():
    rules = fk.Rules(ANIMALS, LABELS)
    layer = torch.nn.Linear(5, 3)
    x = torch.randn(4, 5)

    def compute_loss(x):
        q = rules(layer(x))
        return -q.log_partition.mean() - q.log_prob(q.mode).mean()

    gradients = [
        torch.autograd.grad(f(x), layer.weight)
        for f in (compute_loss, torch.compile(compute_loss, backend="aot_eager"))
    ]
    torch.testing.assert_close(*gradients)


def test_explanations_name_the_rule_behind_each_change():
    rules = fk.Rules("dog -> animal\ncat -> animal\n0.1: dog -> cat", LABELS)
    changed, unchanged = rules(torch.tensor([[3.0, -2, -1], [-1, -1, 1]])).explain()
    assert [str(change) for change in changed] == ["animal: False -> True, because of line 1: dog -> animal"]
    assert unchanged == []
    logits = torch.tensor([[5.0, 0, 0], [9, 9, 9], [0, 1, 2]])
    ((change,),) = fk.Rules(BIO.split("\n")[0], TAGS)(logits, mask=[True, False, True]).explain()
    assert (change.position, change.before, change.after, change.rules[0].line) == (2, "I-X", "B-X", 1)
