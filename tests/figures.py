"""Synthetic inputs for the generators: a tiny T5, sentences for it, and images of a two-part figure."""

import csv
import json

import numpy as np
import torch
from PIL import Image, ImageDraw

SOUNDS = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}
SENTENCES = [
    f"the {size} {animal} {sound} {time} ."
    for size in ("big", "small", "old", "young", "grey", "shy")
    for animal, sound in SOUNDS.items()
    for time in ("today", "again", "softly", "loudly", "outside", "inside")
]


def write_tiny_t5(directory, width=32):
    from transformers import T5Config, T5ForConditionalGeneration, T5Tokenizer

    words = dict.fromkeys(f"▁{word}" for sentence in SENTENCES for word in sentence.split())
    tokens = ["<pad>", "</s>", "<unk>", "▁", *words, *"abcdefghijklmnopqrstuvwxyz._"]
    tokens += [f"<extra_id_{index}>" for index in range(9, -1, -1)]
    tokenizer = T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=10)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"d_model": width, "d_kv": width // 2, "d_ff": 2 * width, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(tokenizer) + 3, decoder_start_token_id=0, **sizes)
    T5ForConditionalGeneration(config).save_pretrained(directory)
    return str(directory)


def draw_figure(colours, pose, size=(16, 16)):
    """Return an image with a square of one colour at each keypoint, and its part mask."""
    image = Image.new("RGB", size, "white")
    mask = Image.new("L", size)
    for index, (colour, (x, y)) in enumerate(zip(colours, pose), 1):
        square = (x - 3, y - 3, x + 2, y + 2)
        ImageDraw.Draw(image).rectangle(square, tuple(colour))
        ImageDraw.Draw(mask).rectangle(square, 100 * index)
    return image, mask


def write_pairs(directory, count, seed=0, name="pairs.csv"):
    """Write `count` source images, targets and masks, and return the path of their table."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        colours = rng.integers(0, 160, (2, 3)).tolist()
        files = [f"{seed}-{index}{suffix}.png" for suffix in "abm"]
        for file in files[:2]:
            pose = [(int(rng.integers(4, 13)), y) for y in (4, 12)]
            image, mask = draw_figure(colours, pose)
            image.save(directory / file)
        mask.save(directory / files[2])
        rows.append([files[0], json.dumps([number for point in pose for number in (*point, 2)]), *files[1:]])
    with open(directory / name, "w", newline="") as file:
        csv.writer(file).writerows([["image", "keypoints", "target", "parts"], *rows])
    return directory / name
