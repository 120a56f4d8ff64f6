"""Detects, from English cue words, questions whose answer is not a set of linked entities."""

import re

from foreknow.graph.query.questions import LinkedQuestion

_GRADED_STEMS = "few|old|young|new|earli|lat|long|short|high|low|bigg|larg|small|tall|great|cheap|fast|slow|heavi|rich"
_CUE_PATTERNS = {
    "a count": re.compile(r"\b(?:how many|number of|count|total|average|sum of)\b"),
    "a comparison": re.compile(
        r"\b(?:than|most|least|more|less|fewer|best|worst|better|worse|first|last|before|after|between"
        rf"|(?:{_GRADED_STEMS})e(?:r|st))\b"
    ),
    "a negation": re.compile(r"\b(?:not|never|except|without|neither|\w+n t)\b"),
    "a choice": re.compile(r"\bor\b"),
    "a reason": re.compile(r"^why\b"),
    "a yes or no": re.compile(
        r"^(?:is|are|was|were|did|does|do|has|have|had|will)\b(?!.*\b(?:wh(?:o|at|ich|ere|en)|you)\b)"
    ),
}


def find_cues(question: LinkedQuestion) -> dict[str, str]:
    """Return each cue outside the question's topics, with the type of answer that it asks for."""
    template = " ".join(question.get_template_words())
    return {cue: answer_type for answer_type, pattern in _CUE_PATTERNS.items() for cue in pattern.findall(template)}
