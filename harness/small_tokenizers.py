"""Real tokenizers of the two kinds that language models use, small enough to build in a test."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|end|>"
_TEXT = [
    'Think first. <search>trail shoes</search><search>road shoes</search> ["red", "blue"]',
    "1. trail shoes\n2. road shoes\n跑步鞋 越野 👟🏃",
]


def byte_level(texts=_TEXT, size=330):
    """As GPT-2, Llama 3 and Qwen. Its merges cross characters, words and tags."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def byte_fallback():
    """As Llama 2, Mistral and Gemma: a character that it lacks is spelt in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens([END])
    return tokenizer


def bytewise(*special):
    """One token a byte, so that in ASCII a token's place is its character's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def transcript(tokenizer, *parts):
    """The ids and mask of texts that the policy and its tools wrote in turn."""
    encoded = [tokenizer.encode(part).ids for part in parts]
    mask = [1 - index % 2 for index, ids in enumerate(encoded) for _ in ids]
    return [token for ids in encoded for token in ids], mask
