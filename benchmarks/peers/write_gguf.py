"""Writes SmolLM2 in llama.cpp's format, since conda-forge's package has no converter.

    write_gguf.py FOLDER float32|bfloat16 FILE

As in llama.cpp's own files, the norms' weights are float32 either way.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = saved["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    added = {token["content"] for token in saved["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in added else kinds.NORMAL for token in tokens])
    writer.add_token_merges(saved["model"]["merges"])
    writer.add_add_bos_token(False)


def main() -> None:
    folder, dtype, path = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    config = json.loads((folder / "config.json").read_bytes())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_width = config["hidden_size"] // heads

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_vocabulary(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        # llama.cpp rotates neighbouring features, and transformers those half a head apart.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)
        new_name = names.get_name(name, try_suffixes=[".weight"])
        if dtype == "bfloat16" and weight.dim() == 2:
            bits = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(new_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(new_name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
