"""`python -m e2e.real.stand_in.model FOLDER`: a mixture-of-experts model with no weights.

Its words are `r<rank>t<position>`, so a reply's text shows who made it, and any gap in it.
"""

import sys

MAX_RANKS = 4
MAX_TOKENS = 8192
_SPECIAL = ("<unk>", "<eos>")


def token_id(rank: int, position: int) -> int:
    """Positions count from 1."""
    return len(_SPECIAL) + rank * MAX_TOKENS + position - 1


def write(folder: str) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import MixtralConfig, PreTrainedTokenizerFast

    words = [f"r{rank}t{n + 1}" for rank in range(MAX_RANKS) for n in range(MAX_TOKENS)]
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        eos_token="<eos>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(folder)
    MixtralConfig(
        architectures=["MixtralForCausalLM"],
        num_hidden_layers=1,
        num_local_experts=4,
        max_position_embeddings=MAX_TOKENS,
        vocab_size=len(vocabulary),
        eos_token_id=vocabulary["<eos>"],
    ).save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1])
