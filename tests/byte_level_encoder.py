"""A tiny random RoBERTa, whose tokenizer encodes the space before a word."""

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import RobertaConfig, RobertaModel, RobertaTokenizer


def save_byte_level_encoder(directory):
    """Save a model with 34 position embeddings, which cover 32 tokens, and return its path."""
    trainer = ByteLevelBPETokenizer()
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    corpus = ["the film was good in a bad film", "Ann left Oslo . ann left oslo"] * 2
    trainer.train_from_iterator(corpus, vocab_size=320, special_tokens=special_tokens, show_progress=False)
    trainer.save_model(str(directory))
    tokenizer = RobertaTokenizer.from_pretrained(directory)
    tokenizer.save_pretrained(directory)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=34, initializer_range=0.2, **sizes)
    RobertaModel(config).save_pretrained(directory)
    return str(directory)
