from arc.testing import checkpoints
from tests.chat import tiny_tokenizer


def write_mixture(folder, **config):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    tiny_tokenizer.save(checkpoints.write(folder, "qwen3_moe", **shape | config))
    return folder
