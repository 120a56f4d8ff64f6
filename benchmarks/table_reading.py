"""CPU time and peak memory of reading a large table, with `read_examples` and with `read_table`.

    python benchmarks/table_reading.py [--rows N] [--files NAME ...] [--baseline OTHER_CHECKOUT/src]

Each measurement runs in a new process. Its time covers opening and reading the file, and excludes imports.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

WORDS = ["parcel", "late", "refund", "invoice", "twice", "broken", "thanks", "order", "wrong", "size"]


def create_record(rng, index):
    text = " ".join(rng.choices(WORDS, k=8))
    return {"id": index, "text": text, "price": round(rng.uniform(0, 5000), 2), "label": rng.choice(WORDS[:3])}


def format_row(rng, index, separator=","):
    return separator.join(map(str, create_record(rng, index).values()))


FILES = {
    "numbers.csv": ("t,x,y", lambda rng, index: f"{index / 100},{rng.random():.6f},{rng.gauss():.6f}"),
    "mixed.csv": ("id,text,price,label", format_row),
    "mixed.tsv": ("id\ttext\tprice\tlabel", lambda rng, index: format_row(rng, index, "\t")),
    "decimal_commas.csv": ("id;text;price;label", lambda rng, index: format_row(rng, index, ";").replace(".", ",")),
    "mixed.jsonl": ("", lambda rng, index: json.dumps(create_record(rng, index))),
}


def write_table(path, row_count):
    header, format_line = FILES[path.name]
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.write(header and f"{header}\n")
        file.writelines(f"{format_line(rng, index)}\n" for index in range(row_count))


def measure_reader(reader, path):
    from foreknow.io.columns import read_table
    from foreknow.io.examples import read_examples

    start = time.process_time()
    if reader == "read_examples":
        deque(read_examples(path, ["label"], ["label"]), maxlen=0)
    else:
        read_table(path)
    seconds = time.process_time() - start
    print(f"{seconds:5.2f} s {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:4.0f} MB", end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--baseline", help="The source directory of another version to measure.")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure_reader(*arguments.measure)
    environments = {"current": dict(os.environ)}
    if arguments.baseline:
        environments["baseline"] = os.environ | {"PYTHONPATH": arguments.baseline}
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.files:
            write_table(path := Path(directory, name), arguments.rows)
            for reader in ("read_examples", "read_table"):
                command = [sys.executable, __file__, "--measure", reader, path]
                results = [
                    f"{version} {subprocess.check_output(command, env=environment, text=True)}"
                    for version, environment in environments.items()
                ]
                print(f"{name:20}{reader:15}{'   '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
