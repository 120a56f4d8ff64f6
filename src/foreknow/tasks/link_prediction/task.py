"""The task `link`."""

import torch
from torch import Tensor, nn

from foreknow.data.facts import Facts
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.graph.nn.embeddings import Embeddings
from foreknow.io.facts import read_fact_sources
from foreknow.logic.relational.completion import Completion
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import RuleSource
from foreknow.report.text import format_change, format_confidences, format_row
from foreknow.serialization.facts import restore_facts
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Task
from foreknow.tasks.link_prediction.config import LinkPredictionConfig
from foreknow.tasks.link_prediction.dataset import IndexedGraph, LinkPredictionDataset
from foreknow.tasks.link_prediction.experiment import LinkPredictionExperiment
from foreknow.tasks.link_prediction.manifest import SCORER_PREFIX, LinkPredictionManifest
from foreknow.tasks.link_prediction.model import LinkPredictionModel, ScorerPlaceholder
from foreknow.tasks.link_prediction.prediction import LinkPrediction
from foreknow.tasks.link_prediction.training import fit_link_model
from foreknow.training.context import TrainingContext


def _restore_embeddings(tensors: dict[str, Tensor], facts: Facts, has_custom_scorer: bool) -> Embeddings:
    scorer_weights = {
        name.removeprefix(SCORER_PREFIX): weight for name, weight in tensors.items() if name.startswith(SCORER_PREFIX)
    }
    scorer = ScorerPlaceholder(scorer_weights) if has_custom_scorer else None
    with torch.device("meta"):
        embeddings = Embeddings(len(facts.entities), len(facts.relations), tensors["entities"].shape[1], scorer)

    def copy_parameter(name: str, placeholder: Tensor) -> nn.Parameter:
        return nn.Parameter(tensors[name].view_as(placeholder).clone())

    embeddings.entities = copy_parameter("entities", embeddings.entities)
    embeddings.relations = copy_parameter("relations", embeddings.relations)
    embeddings.loops = copy_parameter("self_loop_biases", embeddings.loops)
    return embeddings


class LinkPredictionTask(Task[LinkPredictionConfig, LinkPredictionDataset, LinkPredictionModel]):
    """Trains embeddings of a graph. The option `facts` adds training facts, exactly as the data does."""

    manifest_type = LinkPredictionManifest

    def load_dataset(self, data: Data, config: LinkPredictionConfig) -> LinkPredictionDataset:
        sources = [source for source in (data, config.facts) if source is not None]
        if not sources:
            raise DataError("link needs a file of facts, such as rows of subject, relation and object.")
        facts = Facts.merge(read_fact_sources(sources, config.key, allow_edges=True))
        return LinkPredictionDataset.from_facts(facts, to_rule_source(config.rules), config.dev)

    def fit_model(
        self, dataset: LinkPredictionDataset, config: LinkPredictionConfig, context: TrainingContext
    ) -> LinkPredictionModel:
        return fit_link_model(dataset, config, context)

    def restore_model(self, state: ModelState[LinkPredictionManifest], device: torch.device) -> LinkPredictionModel:
        manifest = state.manifest
        facts = restore_facts(state)
        embeddings = _restore_embeddings(state.tensors["embeddings"], facts, manifest["has_custom_scorer"])
        return LinkPredictionModel(
            graph=IndexedGraph(facts),
            embeddings=embeddings.to(device).eval(),
            validation_triples=state.tensors["validation"]["triples"].numpy().copy(),
            completion=Completion(RuleSource.from_manifest(manifest["rules"]), facts) if manifest["rules"] else None,
            confidences=manifest["confidences"],
            report=state.report,
        )

    def format_prediction(self, prediction: LinkPrediction) -> str:
        lines = [format_row(["|".join(prediction["prediction"]), f"{prediction['probability']:.3f}"])]
        for change in prediction.get("explanation", []):
            lines += format_change(change["name"], change["before"], change["after"], change["rules"])
        return "\n".join(lines)

    def format_report(self, report: Report) -> str:
        return format_confidences(report.get("confidences", []))

    def build_experiment(self, data: Data, test: Data, config: LinkPredictionConfig) -> LinkPredictionExperiment:
        return LinkPredictionExperiment(data, test, config)
