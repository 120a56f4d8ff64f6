"""`infer`: run a query on a Markov logic network, a Horn program, a grammar or a relational schema."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch

from foreknow.data.sources import Data
from foreknow.errors import DataError, format_option, format_suggestion, format_truncated, warn
from foreknow.inference.posterior import Approximate
from foreknow.io.atoms import Fact, format_atom, parse_atom, read_atoms, strip_comments
from foreknow.io.examples import TABLE_SUFFIXES, is_path, read_sentences
from foreknow.io.graphs import read_edges
from foreknow.io.options import accept_read_options
from foreknow.io.rdf import RDF_SUFFIXES
from foreknow.io.text import get_suffix, read_text
from foreknow.logic.grammar.module import Grammar
from foreknow.logic.horn.answers import HornPosterior
from foreknow.logic.horn.program import HornProgram
from foreknow.logic.relational.bayes import RelationalModel
from foreknow.logic.relational.dependency import DependencyMarginals, DependencyNetwork
from foreknow.logic.relational.markov import MarkovLogic, split_names
from foreknow.logic.relational.teacher import WorldTeacher
from foreknow.logic.relational.theory import Theory
from foreknow.logic.rules.syntax import RuleSource
from foreknow.tasks.relational_inference.config import InferenceConfig
from foreknow.tasks.relational_inference.results import InferenceResult, LearnedWeight, SentenceParse

_HORN_SUFFIXES = (".pl", ".pro", ".plp", ".problog", ".horn")
_GRAPH_SUFFIXES = (*TABLE_SUFFIXES, *RDF_SUFFIXES)
_MIN_SPAN_PROBABILITY = 1e-9


@dataclass(frozen=True)
class _Request:
    source: RuleSource
    config: InferenceConfig

    @property
    def fact_sources(self) -> list[Data]:
        """The files of facts, or else `facts` as a single in-memory source."""
        facts = self.config.facts
        is_file_list = isinstance(facts, list | tuple) and all(
            is_path(item) and ("(" not in str(item) or os.path.isfile(item)) for item in facts
        )
        return list(facts) if is_file_list else [facts]

    @property
    def training_sources(self) -> list[Data]:
        return [self.config.train] if is_path(self.config.train) else list(self.config.train)

    def read_queries(self) -> list[str]:
        """Return the queries, with each one that names a file replaced by the file's lines."""
        lines = []
        for query in self.config.query:
            is_file = "." in query and os.path.isfile(query)
            lines += strip_comments(read_text(query)).split("\n") if is_file else [query]
        return [line.strip() for line in lines if line.strip()]

    def build_result(
        self, posterior: WorldTeacher | HornPosterior | DependencyMarginals, is_queried: Callable[[str], bool] = bool
    ) -> InferenceResult:
        probabilities = cast(dict[str, float], posterior.probabilities())  # There is a single set of evidence.
        result = InferenceResult(
            marginals={atom: probability for atom, probability in probabilities.items() if is_queried(atom)},
            approximate=posterior.approximate,
            converged=posterior.converged,
        )
        if self.config.mode and not isinstance(posterior, DependencyMarginals):
            result["mode"] = list(filter(is_queried, posterior.true_atoms()))
        return result


def _read_facts(sources: Sequence[Data]) -> list[Fact]:
    """Read atoms from each source. A table of triples gives binary atoms."""
    facts = []
    for source in sources:
        if is_path(source) and get_suffix(source) in _GRAPH_SUFFIXES:
            graph = read_edges(source)
            facts += [
                Fact(graph[index][1], graph[index][::2], True, f"{source}, fact {index + 1}")
                for index in range(len(graph))
            ]
        else:
            facts += read_atoms(source)
    return facts


def _build_query_filter(
    theory: Theory, entities: Mapping[str, list[str]], patterns: Iterable[tuple[str, Fact]]
) -> Callable[[str], bool]:
    """Return a function that tests whether an atom matches any of `patterns`, `(predicate, pattern)` pairs."""
    known = {type_name: set(names) for type_name, names in entities.items()}
    constants_by_predicate: dict[str, dict[tuple[int, ...], set[tuple[str, ...]]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for name, (_, arguments, _, _) in patterns:
        types = theory.predicates[name].types
        if arguments and len(arguments) != len(types):
            raise DataError(f"{format_option('query')}: {name!r} takes {len(types)} arguments, not {len(arguments)}.")
        constants = {index: argument for index, argument in enumerate(arguments) if argument in known[types[index]]}
        for index, argument in enumerate(arguments):
            if index not in constants and not re.fullmatch(r"[a-z_]\w*" if theory.alchemy else r"[a-z_]\d*", argument):
                hint = format_suggestion(argument, entities[types[index]])
                raise DataError(f"{format_option('query')}: no fact or rule names {argument!r}.{hint}")
        constants_by_predicate[name][tuple(constants)].add(tuple(constants.values()))

    def matches_query(text: str) -> bool:
        if () in (constants_by_positions := constants_by_predicate[text.partition("(")[0]]):
            return True
        arguments = parse_atom(text, "").arguments
        return any(
            tuple(arguments[index] for index in positions) in values
            for positions, values in constants_by_positions.items()
        )

    return matches_query


def _check_weights_stated(theory: Theory) -> None:
    if unweighted_rules := [rule for rule in theory.rules if rule.confidence is None]:
        hint = "give it a weight, or end it with a full stop to make it hard" if theory.alchemy else "write a number"
        raise DataError(
            f"{theory.source.name}, {unweighted_rules[0]}\n"
            f"This rule's weight is to be learned. Give {format_option('train')}, or {hint}."
        )


def _infer_markov(request: _Request) -> InferenceResult:
    config = request.config
    model = MarkovLogic(request.source)
    texts = [text for line in request.read_queries() for text in re.findall(r"[^\s,()]+(?:\s*\([^)]*\))?", line)]
    if not (patterns := [parse_atom(text, format_option("query")) for text in texts]):
        names = format_truncated(list(model.theory.predicates))
        raise DataError(f"Name a predicate with {format_option('query')}: {names}.")
    query_names = [model.resolve_predicates(pattern.predicate)[0] for pattern in patterns]
    if worlds := [_read_facts([source]) for source in request.training_sources]:
        model.fit(worlds, query_names, method="propagation" if config.approximate else "exact", closed=config.closed)
    else:
        _check_weights_stated(model.theory)
    grounding = model.ground(_read_facts(request.fact_sources), query_names, config.open, config.closed)
    if empty := [name for name in query_names if not grounding.axes[name].slots.size]:
        raise DataError(f"No fact or rule names an entity for {empty[0]!r} to be about. Give {format_option('facts')}.")
    is_queried = _build_query_filter(model.theory, grounding.entities, zip(query_names, patterns))
    result = request.build_result(grounding(approximate=config.approximate), is_queried)
    result["closed"] = grounding.closed
    if worlds:
        result["weights"] = [
            LearnedWeight(line=rule.line, text=rule.text, weight=weight)
            for rule, weight in zip(model.theory.rules, model.weights.tolist())
            if not rule.is_hard
        ]
    return result


def _is_horn_program(source: Data) -> bool:
    if not is_path(source) or get_suffix(source) in _GRAPH_SUFFIXES:
        return False
    return get_suffix(source) in _HORN_SUFFIXES or bool(re.search(r"::|:-|evidence\(", read_text(source)))


def _infer_horn(request: _Request) -> InferenceResult:
    program_paths = list(filter(_is_horn_program, request.fact_sources))
    facts = _read_facts([source for source in request.fact_sources if source not in program_paths])
    program = HornProgram(request.source, *map(Path, program_paths), facts=facts)
    if examples := [_read_facts([source]) for source in request.training_sources]:
        program.fit(examples)
    else:
        program.check_probabilities_stated()
    posterior = program(request.read_queries() or None, approximate=request.config.approximate)
    if not request.config.query and not program.has_queries:
        raise DataError(
            f"Name a predicate or an atom with {format_option('query')}, or add a line such as query(smokes(X))."
        )
    result = request.build_result(posterior)
    result["evidence_probability"] = posterior.log_partition.exp().item()
    if examples:
        result["learned"] = program.probabilities
    return result


def _infer_grammar(request: _Request) -> InferenceResult:
    """The sentences are the lines of `facts`, and the queries. With `facts`, a query may instead select a label."""
    grammar = Grammar(request.source)
    if training_sources := request.training_sources:
        grammar.fit([values["text"] for source in training_sources for values, _ in read_sentences(source)])
    sentences = [
        (values["text"], location) for source in request.fact_sources for values, location in read_sentences(source)
    ]
    labels = {rule.left for rule in grammar.rules}
    queried_labels = set(request.config.query) & labels if sentences else set()
    sentences += [(text, "The sentence") for text in request.read_queries() if text not in queried_labels]
    if not sentences:
        raise DataError(
            f"Give a sentence with {format_option('query')}, or a file of them with {format_option('facts')}."
        )
    result = InferenceResult(marginals={}, approximate=False, converged=True, parses=[])
    for sentence_number, (text, location) in enumerate(sentences, 1):
        tree, parse_log_probability = grammar.parse(text, source_location=location)
        log_probability = grammar.log_prob(text)
        result["parses"].append(
            SentenceParse(
                sentence=text,
                parse=str(tree),
                parse_log_probability=parse_log_probability,
                probability=log_probability.exp().item(),
                log_probability=log_probability.item(),
            )
        )
        prefix = [str(sentence_number)] if len(sentences) > 1 else []
        for (label, start, stop), probability in grammar.spans(text).items():
            if label in (queried_labels or labels) and probability > _MIN_SPAN_PROBABILITY:
                result["marginals"][format_atom(label, [*prefix, str(start), str(stop)])] = probability
    if training_sources:
        result["grammar"] = str(grammar)
    return result


def _collect_tables(sources: Sequence[Data]) -> dict[str, Data]:
    """Merge dicts of tables and files, each of which is the table that its stem names."""
    tables: dict[str, Data] = {}
    for source in sources:
        tables |= source if isinstance(source, dict) else {Path(source).name.partition(".")[0]: source}
    return tables


def _infer_schema(request: _Request, is_dependency_network: bool = False) -> InferenceResult:
    """Without `train`, the model is fitted to the known cells of `facts`."""
    model = DependencyNetwork(request.source) if is_dependency_network else RelationalModel(request.source)
    attributes = list(model.schema.parents)
    query_names = [name.strip() for line in request.read_queries() for name in line.split(",")] or attributes
    if unknown_names := [name for name in query_names if name not in attributes]:
        hint = format_suggestion(unknown_names[0], attributes)
        raise DataError(f"{request.source.name} has no attribute {unknown_names[0]!r}.{hint}")
    tables = _collect_tables(request.fact_sources)
    training_tables = _collect_tables(request.training_sources) or tables
    posterior: WorldTeacher | DependencyMarginals
    if isinstance(model, RelationalModel):
        approximate = request.config.approximate
        posterior = model.fit(training_tables, approximate=approximate)(tables, approximate=approximate)
    elif request.config.mode:
        raise DataError("A dependency network defines no joint distribution, so it has no most probable world.")
    else:
        posterior = model.fit(training_tables)(tables)
    return request.build_result(posterior, lambda atom: atom.partition("(")[0] in query_names)


type _Runner = Callable[[_Request], InferenceResult]

_RUNNERS_BY_SUFFIX: dict[str, _Runner] = {
    **dict.fromkeys((".mln", ".rules"), _infer_markov),
    **dict.fromkeys(_HORN_SUFFIXES, _infer_horn),
    **dict.fromkeys((".pcfg", ".cfg", ".grammar"), _infer_grammar),
    ".prm": _infer_schema,
    ".rdn": partial(_infer_schema, is_dependency_network=True),
}
_RUNNERS_BY_PATTERN: dict[str, _Runner] = {
    r"(?i)\bfor ?all\b": _infer_markov,
    r"::|:-|^query\(": _infer_horn,
    r"^\s*\w+\.\w+\s*(<-|->|:)": _infer_schema,
    r"->.*(['\"]|\[[\d.]+\])": _infer_grammar,
}


def _select_runner(source: RuleSource) -> _Runner:
    """Identify the language of `source` by its file suffix, or else by its syntax."""
    uncommented = re.sub(r"(#|%|//).*", "", source.text)
    matches = (run for pattern, run in _RUNNERS_BY_PATTERN.items() if re.search(pattern, uncommented, re.MULTILINE))
    return _RUNNERS_BY_SUFFIX.get(get_suffix(source.name)) or next(matches, _infer_markov)


@accept_read_options
def infer(
    knowledge: str | os.PathLike[str],
    facts: Data = (),
    query: str | Sequence[str] = (),
    *,
    train: Data = (),
    approximate: Approximate = None,
    mode: bool = False,
    open: Sequence[str] = (),
    closed: Sequence[str] = (),
    seed: int = 0,
) -> InferenceResult:
    """Compute the probabilities of atoms from knowledge and facts, without a network.

    Args:
        knowledge: A file of first-order rules, Horn clauses, a grammar or a schema, or the text of one.
        facts: A file, a list of files, a list of atoms, or a dict of tables.
        query: Predicates, atoms, attributes or sentences, or files of them.
        train: A file or files from which to learn the weights or probabilities first.
        approximate: "sampling" (or True) or "propagation". By default inference is exact.
        mode: Also list the queried atoms that are true in the most probable world.
        open: For Markov logic, predicates whose unlisted atoms are unknown.
        closed: For Markov logic, predicates whose unlisted atoms are false.
        seed: The seed of approximate inference by sampling.

    Returns:
        A dict with the `"marginals"` of the queried atoms, and whether they are `"approximate"` and have
        `"converged"`. `InferenceResult` lists the further keys of each kind of knowledge.

    Example:
        >>> import foreknow as fk
        >>> result = fk.infer("0.2::rain. 0.5::sprinkler. wet :- rain. wet :- sprinkler.", query="wet")
        >>> round(result["marginals"]["wet"], 3)
        0.6
    """
    config = InferenceConfig(
        facts=facts,
        query=query,
        train=train,
        approximate=approximate,
        mode=mode,
        open=split_names(open) if isinstance(open, str) else open,
        closed=split_names(closed) if isinstance(closed, str) else closed,
        seed=seed,
    )
    is_text = (
        isinstance(knowledge, str) and re.search(r"\n|->|<-|::|:-|\(", knowledge) and not os.path.isfile(knowledge)
    )
    source = RuleSource.from_text(knowledge if is_text else Path(knowledge), "knowledge")
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        result = _select_runner(source)(_Request(source, config))
    if not result["converged"]:
        warn("The approximation did not converge, so these probabilities may be inaccurate.")
    return result
