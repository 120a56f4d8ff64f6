"""Shared benchmark utilities: data set directories, timing, result caching and table output."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
RESULTS_DIRECTORY = Path(__file__).parent / "results"
DATASET_SOURCES = {
    "conll2003": "github.com/synalp/NER (Tjong Kim Sang and De Meulder 2003)",
    "wnut17": "github.com/leondz/emerging_entities_17 (Derczynski et al. 2017)",
    "hmc": "github.com/EGiunchiglia/C-HMCNN (Vens et al. 2008; Klimt and Yang 2004)",
    "metaqa": "github.com/yuyuz/MetaQA (Zhang et al. 2018)",
    "metaqa_text": "github.com/prust/wikipedia-movie-data (Wikipedia contributors)",
    "wikimovies": "github.com/TeamCohen/TensorLog (Miller et al. 2016)",
    "pathquestion": "github.com/zmtkeke/IRN (Zhou et al. 2018)",
    "fb15k-237": "github.com/TimDettmers/ConvE (Toutanova and Chen 2015)",
    **dict.fromkeys(("umls", "kinship", "wn18rr"), "github.com/TimDettmers/ConvE (Dettmers et al. 2018)"),
    "codex-s": "github.com/tsafavi/codex (Safavi and Koutra 2020)",
    "cora": "github.com/DeepGraphLearning/GMNN (Sen et al. 2008; Yang et al. 2016)",
    "aifb": "github.com/pbloem/gated-rgcn (Ristoski et al. 2016; Schlichtkrull et al. 2018)",
    "coco5k": "cocodataset.org (Lin et al. 2014), as 4,948 images of train2014 with WordNet 3.1's edges",
    "mln": "github.com/expressGNN/ExpressGNN (Richardson and Domingos 2006; Zhang et al. 2020)",
    "gum_trees": "github.com/amir-zeldes/gum (Zeldes 2017)",
    "reviews": "ai.stanford.edu/~amaas/data/sentiment (Maas et al. 2011), as its sentences of 6 to 16 tokens",
    "poses": "github.com/jrconway3/Universal-LPC-spritesheet (the Liberated Pixel Cup artists), as arrays of layers",
    "road_r": "github.com/EGiunchiglia/ROAD-R (Giunchiglia et al. 2023)",
    "sst2": "github.com/ZhitingHu/logicnn and stanfordnlp/sentiment-treebank (Socher et al. 2013)",
    "semantic_loss": "github.com/UCLA-StarAI/Semantic-Loss (Xu et al. 2018; Kamishima 2003)",
}


def get_dataset_directory(name):
    """Return the directory of the data set `name` under `FOREKNOW_DATA`. Exit with its source if it is missing."""
    directory = Path(os.environ.get("FOREKNOW_DATA", "data")) / name
    if not directory.is_dir():
        sys.exit(f"Set FOREKNOW_DATA to a directory that contains {name}/, published at {DATASET_SOURCES[name]}.")
    return directory


def measure_median_times(functions, total_seconds=1.0, round_count=5, warmup_count=3):
    """Return each function's median wall time per call, in seconds. The functions alternate in every round."""
    times = {name: [] for name in functions}
    for function in functions.values():
        for _ in range(warmup_count):
            function()
    for _ in range(round_count):
        for name, function in functions.items():
            deadline = time.perf_counter() + total_seconds / round_count
            while (start := time.perf_counter()) < deadline:
                function()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def measure_cpu_time(function):
    """Return `(function(), CPU seconds)`. CPU time is nearly independent of other load on the machine."""
    start = time.process_time()
    return function(), time.process_time() - start


def measure_with_best_thread_count(functions, **options):
    """Return the lower of each function's `measure_median_times` with one thread and with all threads."""
    import torch

    results = []
    max_thread_count = torch.get_num_threads()
    for thread_count in sorted({1, max_thread_count}):
        torch.set_num_threads(thread_count)
        results.append(measure_median_times(functions, **options))
    return {name: min(result[name] for result in results) for name in functions}


def print_table_row(*cells):
    """Print one row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def load_or_compute(name, compute):
    """Return the result cached in `results/<name>.json`, calling `compute` if there is none, so a study can resume."""
    path = RESULTS_DIRECTORY / f"{name}.json"
    if not path.exists():
        start = time.perf_counter()
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result | {"seconds": round(time.perf_counter() - start)}))
        print(name, path.read_text(), file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def format_confidence_interval(values, scale=100):
    """Format the mean of `values` and the half-width of its 95% confidence interval, both multiplied by `scale`."""
    from scipy import stats

    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else float("nan")
    return f"{scale * statistics.fmean(values):.2f} ± {scale * half_width:.2f}"


def get_column(results, key):
    return [result[key] for result in results]


def compute_paired_differences(results, key, baseline, baseline_key=None):
    """Return `results[i][key] - baseline[i][baseline_key or key]` for each seed i."""
    return [result[key] - baseline_result[baseline_key or key] for result, baseline_result in zip(results, baseline)]
