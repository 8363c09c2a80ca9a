#!/usr/bin/env python3
"""Checks that `llm tokenize` gives the ids of Hugging Face's `tokenizers`.

It compares them on a megabyte of generated text, for each given model folder and for small
tokenizers that it trains in the style of each family. Needs tokenizers 0.23: 1.0 cannot train.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

ALPHABETS = [
    (0x61, 0x7A),  # Latin
    (0xC0, 0x17F),  # Latin with accents
    (0x300, 0x36F),  # Combining marks
    (0x391, 0x3C9),  # Greek
    (0x410, 0x44F),  # Cyrillic
    (0x591, 0x5EA),  # Hebrew
    (0x621, 0x669),  # Arabic
    (0x901, 0x96F),  # Devanagari
    (0xE01, 0xE59),  # Thai
    (0x1100, 0x11FF),  # Hangul letters, which NFC joins
    (0x1E00, 0x1FFF),  # Letters with several accents
    (0x2000, 0x218F),  # Spaces, punctuation, fractions and Roman numerals
    (0x3041, 0x30FF),  # Kana
    (0x4E00, 0x4FFF),  # Han
    (0xAC00, 0xAD00),  # Hangul syllables
    (0x1F300, 0x1FAFF),  # Emoji
    (0x10000, 0x1FFFF),  # Rare and recent scripts
]
PHRASES = [
    *("the", "The", "of", "and", "tokenizer", "international", "naïve", "nai\u0308ve", "STRASSE"),
    *("it's", "IT'S", "we'll", "I'M", "they'Re", "don’t", "'ſ", "3.14159", "1,000,000", "2024"),
    *("for (int i = 0; i < n; ++i) {", "}\n", "x->y", "def f(*args):\n    return", "</div>", "//"),
    *(
        "👩\u200d👩\u200d👧",
        "👍🏽",
        "🇯🇵",
        "❤\ufe0f",
        "1\ufe0f\u20e3",
        "▁",
        "▁▁",
        "Ġ",
        "<0x0A>",
        "\ufffd",
    ),
    *("<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|begin_of_text|>", "<|im_"),
    *("[left]", "[right]", "[both]", "word", "wordy", "café", "cafe\u0301", "two words"),
]
SPACES = [
    *("", "\t", "\n", "\r\n", "\r", "\n\n", "  ", "    ", " \n ", "\v", "\f", "\0", "\x04", "\x1c"),
    *("\x85", "\xa0", "\u1680", "\u180e", "\u2003", "\u200b", "\u2028", "\u3000", "\ufeff"),
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
BYTE_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def mixed_text(seed: int, size: int) -> str:
    """At least `size` bytes. Words repeat, so that a tokenizer can learn merges in each script."""
    spelling = random.Random(0)
    words = [
        "".join(chr(spelling.randint(*alphabet)) for _ in range(spelling.randint(1, 7)))
        for alphabet in ALPHABETS * 60
    ]
    rng = random.Random(seed)
    parts = []
    while size > 0:
        kind = rng.random()
        if kind < 0.1:
            part = "".join(chr(rng.randint(*rng.choice(ALPHABETS))) for _ in range(3))
        else:
            part = rng.choice(words if kind < 0.5 else PHRASES)
        part += " " if rng.random() < 0.5 else rng.choice(SPACES)
        parts.append(part * (rng.randint(2, 300) if rng.random() < 0.001 else 1))
        size -= len(parts[-1].encode())
    return "".join(parts)


def with_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.add_tokens(
        [
            AddedToken("[left]", lstrip=True, normalized=False),
            AddedToken("[right]", rstrip=True, normalized=False),
            AddedToken("[both]", lstrip=True, rstrip=True, normalized=True),
            AddedToken("word", single_word=True, normalized=False),
            AddedToken("cafe\u0301", normalized=True),
            AddedToken("two words", normalized=True),
        ]
    )
    return tokenizer


def sentencepiece_style(text: str, legacy: bool) -> Tokenizer:
    """Llama 2's, or without `legacy` Mistral's. That one lacks some bytes, and so needs <unk>."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256 if legacy else 0xF0)]
    trainer = trainers.BpeTrainer(
        vocab_size=2500, special_tokens=special + byte_tokens, show_progress=False
    )
    # The trainer's own limit on the alphabet breaks ties at random.
    common = {character for character, _ in Counter(text).most_common(600)}
    trained.train_from_iterator(["".join(c for c in text if c in common)], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    if legacy:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return with_added_tokens(tokenizer)


def split_then_bytes(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def byte_level_style(text: str, pattern: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = split_then_bytes(pattern)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2500, initial_alphabet=BYTE_ALPHABET, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def llama3_style(text: str) -> Tokenizer:
    saved = json.loads(byte_level_style(text, LLAMA3_PATTERN).to_str())
    # With the later merges gone, only ignore_merges can find their tokens.
    saved["model"] |= {"ignore_merges": True, "merges": saved["model"]["merges"][:1500]}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    start = "<|begin_of_text|>"
    tokenizer.add_special_tokens([start])
    template = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return with_added_tokens(tokenizer)


def qwen2_style(text: str) -> Tokenizer:
    tokenizer = byte_level_style(text, QWEN2_PATTERN)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>"])
    tokenizer.post_processor = processors.ByteLevel()
    return with_added_tokens(tokenizer)


def probe(pre_tokenizer: pre_tokenizers.PreTokenizer) -> Tokenizer:
    """Its ids show whether a word ends after "a", "1" or "!"."""
    merges = [(first, second) for first in "a1!" for second in BYTE_ALPHABET]
    tokens = BYTE_ALPHABET + [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def code_point_cases(characters: list[str]) -> Iterator[tuple[str, Tokenizer, str]]:
    """Each asks one question of Unicode's tables about every character."""

    def text(template: str) -> str:
        return "".join(template.format(character) for character in characters)

    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    yield "letters, numbers and spaces", probe(words), text("a{0}1{0}!{0}")
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(), only_bytes])
    yield "digits", probe(digits), text("a{0}")
    cases = split_then_bytes(r"a[\p{Lu}\p{Lt}\p{M}]|1[\p{Ll}\p{M}\p{P}]|![\p{Lm}\p{P}\p{S}]|[a1!]")
    yield "other categories", probe(cases), text("a{0}1{0}!{0}")

    tokenizer = probe(only_bytes)
    tokenizer.add_tokens([AddedToken("ab", single_word=True), AddedToken("[]", rstrip=True)])
    yield "beside added tokens", tokenizer, text(".ab{0}[]{0}")

    tokenizer = probe(only_bytes)
    tokenizer.normalizer = normalizers.NFC()
    yield (
        "NFC",
        tokenizer,
        text("a\u0345{0}\u0334 가{0} ") + normalizers.NFD().normalize_str(text("{0}")),
    )


def agrees(program: Path, name: str, folder: Path, text: str, scratch: Path) -> bool:
    file = scratch / "text.txt"
    file.write_bytes(text.encode())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with (scratch / "ids.txt").open("w+") as output:
        with subprocess.Popen([program, "tokenize", folder, file], stdout=output) as process:
            expected = tokenizer.encode_batch_fast([text])[0].ids
        output.seek(0)
        ids = [int(word) for word in output.read().split()]
    if process.returncode != 0:
        print(f"{name}: FAILED with status {process.returncode}")
        return False
    if ids == expected:
        print(f"{name}: {len(ids):,} ids are equal")
        return True

    pairs = enumerate(zip(ids, expected, strict=False))
    at = next((i for i, (ours, theirs) in pairs if ours != theirs), min(len(ids), len(expected)))
    print(f"{name}: FAILED at id number {at}")
    for side, all_ids in (("ours", ids), ("theirs", expected)):
        print(f"  {side}: {[tokenizer.id_to_token(id) for id in all_ids[max(at - 6, 0) : at + 6]]}")
    return False


def generated_cases(text: str, code_points: Iterable[int]) -> Iterator[tuple[str, Tokenizer, str]]:
    training = text[:60_000]
    yield "Llama 2's style", sentencepiece_style(training, legacy=True), text
    yield "Mistral's style", sentencepiece_style(training, legacy=False), text
    yield "Llama 3's style", llama3_style(training), text
    yield "Qwen2's style", qwen2_style(training), text
    yield from code_point_cases([chr(c) for c in code_points if not 0xD800 <= c < 0xE000])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the program llm")
    parser.add_argument("folders", type=Path, nargs="*", help="folders with a tokenizer.json")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--every-code-point", action="store_true", help="and not a sample; takes minutes"
    )
    args = parser.parse_args()

    program = args.program.resolve()
    text = mixed_text(args.seed, 1 << 20)
    sample = random.Random(args.seed).sample(range(0x20000), 10_000)
    code_points = range(0x110000) if args.every_code_point else sample
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        results = [agrees(program, str(folder), folder, text, scratch) for folder in args.folders]
        for name, tokenizer, case_text in generated_cases(text, code_points):
            tokenizer.save(str(scratch / "tokenizer.json"))
            results.append(agrees(program, name, scratch, case_text, scratch))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
