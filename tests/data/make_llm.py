"""Writes the folder `llm`. It needs `pip install gguf torch transformers safetensors`."""

import json
import pathlib
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file

FOLDER = pathlib.Path(__file__).parent / "llm"
Kind = gguf.GGMLQuantizationType
SIZES = dict(vocab_size=40, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
             num_key_value_heads=2, max_position_embeddings=64, rms_norm_eps=1e-5)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(rope_parameters=dict(LLAMA3, rope_theta=100.0)),
    "mistral": dict(sliding_window=5, rope_parameters=dict(rope_type="linear", factor=3.0, rope_theta=1e4)),
    "qwen2": dict(use_sliding_window=True, sliding_window=19, max_window_layers=1, tie_word_embeddings=True,
                  rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=50.0)),
    "qwen3": dict(head_dim=20, num_key_value_heads=1, tie_word_embeddings=True),
}


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks(random: np.random.Generator) -> None:
    """Random blocks of each type with their values, numbers with their blocks, and a value of each type."""
    writer = gguf.GGUFWriter(FOLDER / "blocks.gguf", "test")
    numbers = (random.normal(size=(4, 64)) * [[1], [1e-5], [300], [0]]).astype(np.float32)
    writer.add_tensor("numbers", numbers)
    scales = {Kind.Q8_0: [0], Kind.Q4_0: [0], Kind.Q4_1: [0, 1], Kind.Q5_0: [0], Kind.Q5_1: [0, 1],
              Kind.Q4_K: [0, 1], Kind.Q5_K: [0, 1], Kind.Q6_K: [104]}
    for kind, halves in scales.items():
        name, (length, size) = kind.name.lower(), gguf.GGML_QUANT_SIZES[kind]
        data = random.integers(0, 256, (3 * 512 // length, size), dtype=np.uint8)
        data.view(np.float16)[:, halves] = random.normal(size=(len(data), len(halves))) / 256
        writer.add_tensor(name, data.reshape(3, -1), raw_dtype=kind)
        writer.add_tensor(f"{name}.bytes", data.view(np.int8))
        writer.add_tensor(f"{name}.values", gguf.dequantize(data.reshape(3, -1), kind))
        if length == 32:
            writer.add_tensor(f"{name}.rounded", gguf.quantize(numbers, kind), raw_dtype=kind)
    for kind in (Kind.F16, Kind.BF16):
        writer.add_tensor(kind.name.lower(), gguf.quantize(numbers, kind), raw_dtype=kind)
    writer.add_uint8("small", 200)
    writer.add_int64("large", -(2**40))
    writer.add_float32("half", 0.5)
    writer.add_bool("flag", True)
    writer.add_array("words", ["é", "", "a\nb"])
    writer.add_array("nested", [[1, 2], [3]])
    finish(writer)


def as_gguf(model: transformers.PreTrainedModel) -> None:
    writer = gguf.GGUFWriter(FOLDER / "llama.gguf", "llama")
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(100.0)
    writer.add_tensor("rope_freqs.weight", (100.0 ** -(torch.arange(4) / 4) / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
        data = gguf.quantize(tensor.numpy(), Kind.BF16)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=Kind.BF16)
    finish(writer)


def small_model(family: str) -> None:
    config = transformers.AutoConfig.for_model(family, **(SIZES | MODELS[family]))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.copy_((torch.randn_like(parameter) / 4 + (parameter.ndim == 1)).bfloat16())
    tokens, positions = torch.randint(0, 40, (1, 37)), torch.arange(37)[None] * 3 // 2 + 4
    tensors = {name: tensor.bfloat16() for name, tensor in model.named_parameters()}
    moved = model(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens)).logits[:, -1].clone()
    tensors |= {"tokens": tokens, "logits": model(tokens).logits, "positions": positions, "moved_logits": moved}
    save_file(tensors, FOLDER / f"{family}.safetensors", {"config": json.dumps(config.to_dict())})
    if family == "llama":
        as_gguf(model)


def results() -> None:
    """The probabilities under each sampling setting, and what SmolLM2 makes of a prompt."""
    logits, history = torch.randn(1, 12) * 2, torch.tensor([[0, 3, 3, 7, 9]])
    steps = {
        "penalty": transformers.RepetitionPenaltyLogitsProcessor(1.8),
        "temperature": transformers.TemperatureLogitsWarper(1.7),
        "top_k": transformers.TopKLogitsWarper(7),
        "top_p": transformers.TopPLogitsWarper(0.85),
        "min_p": transformers.MinPLogitsWarper(0.2),
    }
    tensors = {name: step(history, logits.clone()).softmax(-1) for name, step in steps.items()}
    tensors |= {"logits": logits, "all": transformers.LogitsProcessorList(steps.values())(history, logits.clone()).softmax(-1)}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": "Name 3 rivers, s'il vous plaît."}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    prompt = prompt["input_ids"]
    tensors |= {"smollm2.prompt": prompt, "smollm2.logits": model(prompt).logits[0, -1, :1000].clone()}
    tensors["smollm2.greedy"] = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1]:].clone()
    save_file(tensors, FOLDER / "results.safetensors", {"transformers": transformers.__version__})


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    blocks(np.random.default_rng(0))
    for each in MODELS:
        small_model(each)
    results()
