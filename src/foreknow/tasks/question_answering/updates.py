"""Builds a new knowledge base with facts and documents added, replaced or removed."""

from collections.abc import Sequence
from pathlib import Path

from foreknow.data.options import Names
from foreknow.data.sources import Data
from foreknow.errors import DataError, format_count, format_suggestion, format_truncated
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.io.documents import read_documents
from foreknow.io.examples import is_path
from foreknow.io.facts import read_facts
from foreknow.tasks.question_answering.dataset import check_knowledge_options, read_passages

_MAX_LISTED_FACTS = 5


def add_knowledge(
    knowledge_base: KnowledgeBase, extra_names: Sequence[str], facts: Data, documents: Data, key: Names, replace: bool
) -> KnowledgeBase:
    """With `replace`, drop old facts with a new fact's subject and relation, and documents with a new one's name."""
    check_knowledge_options(facts, documents, key)
    new_passages = read_passages(documents)
    replaced_names = {passage.name for passage in new_passages} if replace else set()
    old_passages = [passage for passage in knowledge_base.corpus.passages if passage.name not in replaced_names]
    all_facts = knowledge_base.facts
    if facts is not None:
        all_facts = all_facts.add_facts(read_facts(facts, key), replace)
    return KnowledgeBase.from_sources(all_facts, list(dict.fromkeys(old_passages + new_passages)), extra_names)


def _resolve_document_names(documents: Data, known_names: set[str]) -> set[str]:
    """`documents` holds names, or anything that `read_documents` accepts."""
    items = [documents] if is_path(documents) else documents
    if not (isinstance(items, list | tuple) and all(map(is_path, items))):
        return {document.name for document in read_documents(documents)}
    names: set[str] = set()
    for item in items:
        if str(item) in known_names or not Path(item).exists():
            names.add(str(item))
        else:
            names.update(document.name for document in read_documents(item))
    return names


def remove_knowledge(
    knowledge_base: KnowledgeBase, extra_names: Sequence[str], facts: Data, documents: Data, key: Names
) -> KnowledgeBase:
    """Raise `DataError` if one of `facts` or `documents` is not in `knowledge_base`."""
    check_knowledge_options(facts, documents, key)
    remaining_facts = knowledge_base.facts
    if facts is not None:
        remaining_facts, absent = remaining_facts.remove_facts(read_facts(facts, key))
        if absent:
            listing = format_truncated([" | ".join(triple) for triple in absent], _MAX_LISTED_FACTS, "\n  ")
            count = format_count(len(absent), "fact")
            raise DataError(f"Nothing was removed, because the model lacks {count} of these:\n  {listing}")
    known_names = {passage.name for passage in knowledge_base.corpus.passages}
    removed_names = set() if documents is None else _resolve_document_names(documents, known_names)
    if unknown_names := removed_names - known_names:
        name = min(unknown_names)
        suggestion = format_suggestion(name, known_names)
        raise DataError(f"Nothing was removed, because the model has no document called {name!r}.{suggestion}")
    passages = [passage for passage in knowledge_base.corpus.passages if passage.name not in removed_names]
    return KnowledgeBase.from_sources(remaining_facts, passages, extra_names)
