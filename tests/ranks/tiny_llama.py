"""A tiny Llama, with a tokenizer and rows of text, as a user's script would have them."""

import random

import torch
import torch.distributed as dist
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<eos>", "<pad>", *(f"w{number}" for number in range(48))]
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": len(WORDS),
}


def llama(**options):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | options, eos_token_id=0, bos_token_id=None))


def tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<pad>")


def texts(count, seed):
    """Their lengths differ, so the ranks and the micro-batches have unequal numbers of tokens."""
    chance = random.Random(seed)
    return [" " + " ".join(chance.choices(WORDS[2:], k=chance.randint(2, 9))) for _ in range(count)]


def saved_by_first_rank(model, folder, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder
