"""Answers, evidence and abstentions as plain data and as text."""

from typing import NotRequired, TypedDict

from foreknow.errors import format_truncated
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.evidence import EvidenceStep
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.tasks.question_answering.ranking import CandidateRanking

MAX_EXPLAINED_ANSWERS = 200
_MAX_EVIDENCE_ITEMS = 6
_MAX_NAMES_WITH_SUGGESTIONS = 3


class CitedPassage(TypedDict):
    passage: str
    document: str


EvidenceItem = TypedDict(
    "EvidenceItem",
    {
        "fact": NotRequired[list[str]],
        "passage": NotRequired[str],
        "document": NotRequired[str],
        "from": str,
        "to": str,
        "hop": int,
        "share": float,
    },
)
"""A fact, or a passage with its document. "share" is the fraction of the answer's probability mass that it carried."""


class ScoredAnswer(TypedDict):
    answer: str
    probability: float
    evidence: NotRequired[list[EvidenceItem]]
    """With `explain`, for the first `MAX_EXPLAINED_ANSWERS` answers."""


class AnswerPrediction(TypedDict):
    """The result for one question."""

    question: str
    prediction: list[str]
    """The answers, best first. It is empty if the model abstains."""
    probability: float
    """That of the first answer."""
    answers: list[ScoredAnswer]
    read_as: NotRequired[dict[str, str]]
    """The entity that each mistyped name was corrected to."""
    incomplete: NotRequired[bool]
    """Present if the search was truncated."""
    reason: NotRequired[str]
    """Why the model abstains."""
    near: NotRequired[list[str]]
    """With `explain`, if the model abstains: known names that resemble unknown ones in the question."""
    best_passage: NotRequired[CitedPassage]
    """With `explain`, if the model abstains: the passage that BM25 ranks first."""


def _describe_step(knowledge_base: KnowledgeBase, step: EvidenceStep) -> EvidenceItem:
    facts = knowledge_base.facts
    item: EvidenceItem = {
        "from": knowledge_base.entities[step.source],
        "to": knowledge_base.entities[step.target],
        "hop": step.hop,
        "share": round(step.fraction, 3),
    }
    if step.item < len(facts):
        return {"fact": list(facts[step.item]), **item}
    passage = knowledge_base.corpus.passages[step.item - len(facts)]
    return {"passage": passage.text, "document": passage.name, **item}


def build_answer(
    knowledge_base: KnowledgeBase,
    text: str,
    question: LinkedQuestion,
    ranking: CandidateRanking,
    index: int,
    explain: bool,
) -> AnswerPrediction:
    """Return the prediction for question `index` of `ranking`, which has an answer. `text` is the caller's question."""
    names = knowledge_base.entities
    answers: list[ScoredAnswer] = []
    for candidate in ranking.get_answer_range(index):
        probability = float(f"{ranking.probabilities[candidate]:.5g}")
        answers.append({"answer": names[ranking.entities[candidate]], "probability": probability})
        if explain and len(answers) <= MAX_EXPLAINED_ANSWERS:
            steps = sorted(ranking.trace_evidence(candidate, _MAX_EVIDENCE_ITEMS), key=lambda step: step.hop)
            answers[-1]["evidence"] = [_describe_step(knowledge_base, step) for step in steps]
    prediction: AnswerPrediction = {
        "question": text,
        "prediction": [answer["answer"] for answer in answers],
        "probability": answers[0]["probability"],
        "answers": answers,
    }
    if typos := [topic for topic in question.topics if topic.has_typo]:
        prediction["read_as"] = {question.text[topic.start : topic.end]: names[topic.entities[0]] for topic in typos}
    if ranking.is_truncated(index):
        prediction["incomplete"] = True
    return prediction


def _suggest_names(knowledge_base: KnowledgeBase, question: LinkedQuestion) -> list[str]:
    phrases = question.unknown_names
    if not (phrases or question.is_marked or any(topic.is_exact for topic in question.topics)):
        phrases = question.content_phrases
    suggestions = map(knowledge_base.names.suggest_names, phrases[:_MAX_NAMES_WITH_SUGGESTIONS])
    return list(dict.fromkeys(name for names in suggestions for name in names))


def build_abstention(
    knowledge_base: KnowledgeBase, text: str, question: LinkedQuestion, reason: str, explain: bool
) -> AnswerPrediction:
    """Return the prediction for a question that gets no answer."""
    prediction = AnswerPrediction(question=text, prediction=[], probability=0.0, answers=[], reason=reason)
    if explain:
        prediction["near"] = _suggest_names(knowledge_base, question)
        if prediction["near"]:
            prediction["reason"] += f" Near names: {format_truncated(list(map(repr, prediction['near'])))}."
        corpus = knowledge_base.corpus
        for index in corpus.search_passages(question.text, question.select_definite_topics().seed_entities, 1):
            prediction["best_passage"] = {
                "passage": corpus.passages[index].text,
                "document": corpus.passages[index].name,
            }
    return prediction


def has_explanation(prediction: AnswerPrediction) -> bool:
    """Return whether `prediction` was made with `explain`."""
    return "near" in prediction or any("evidence" in answer for answer in prediction["answers"])


def format_answers(prediction: AnswerPrediction) -> str:
    """Return the output of the `ask` command: each answer with its evidence, or the reason for abstaining."""
    lines = [f"Reading {text!r} as {name!r}." for text, name in prediction.get("read_as", {}).items()]
    for answer in prediction["answers"]:
        lines.append(f"{answer['answer']}\t{answer['probability']:.3f}")
        fractions: dict[str, float] = {}
        for item in answer.get("evidence", ()):
            text = " | ".join(item["fact"]) if "fact" in item else f'{item["document"]}: "{item["passage"]}"'
            fractions[text] = max(item["share"], fractions.get(text, 0))
        lines += [f"  {fraction:4.0%}  {text}" for text, fraction in fractions.items()]
    if prediction.get("incomplete"):
        lines.append("Some entity on the way has too many links to follow, so there may be more answers.")
    if "reason" in prediction:
        lines.append(f"No answer. {prediction['reason']}")
    if passage := prediction.get("best_passage"):
        lines.append(f'The best passage is in {passage["document"]}: "{passage["passage"]}"')
    return "\n".join(lines)
