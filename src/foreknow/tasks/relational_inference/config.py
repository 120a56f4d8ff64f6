"""The options of `infer`."""

from dataclasses import dataclass

from foreknow.data.options import Names, Options, define_option
from foreknow.data.sources import Data


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(Options):
    facts: Data = define_option(
        (), "Atoms, triples, sentences or a schema's table.", metavar="FILE", is_repeatable=True, is_path=True
    )
    query: Names = define_option((), "A predicate, an atom, an attribute or a sentence.", metavar="NAME")
    train: Data = define_option((), "Facts to learn weights or probabilities from.", metavar="FILE", is_repeatable=True)
    approximate: str | bool | None = define_option(
        None,
        "The approximation for knowledge that is intractable to compile. By default inference is exact.",
        metavar="sampling|propagation",
    )
    mode: bool = define_option(False, "Also give the most probable world.")
    open: Names = define_option((), "A predicate whose unlisted atoms are unknown.", metavar="NAME")
    closed: Names = define_option((), "A predicate whose unlisted atoms are false.", metavar="NAME")
    seed: int = define_option(0, "The seed of approximate inference by sampling.", metavar="N")
