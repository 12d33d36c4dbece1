"""Trains a LoRA over int4 weights with transformers' Trainer, on one GPU or several. Needs peft.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt adapter --group-size 64
torchrun --nproc-per-node 2 examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt adapter --group-size 64
"""

import argparse
from pathlib import Path

import peft
import torch
from torch._inductor import config as inductor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import cutlass_backend

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a name on the Hugging Face hub, or a local folder")
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("output", help="a folder for the adapter")
parser.add_argument("--group-size", type=int, default=128, help="of the int4 scales")
parser.add_argument("--window", type=int, default=512, help="tokens in each sample")
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()

try:
    text = arguments.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {arguments.text} as UTF-8: {error}")
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
if not 2 <= arguments.window <= len(tokens):
    parser.error(f"--window must be from 2 to the {len(tokens)} tokens of {arguments.text}")
samples = [{"input_ids": x, "labels": x} for x in tokens.unfold(0, arguments.window, arguments.window)]

# Trainer takes only torch's own backends by name, so our kernels join Inductor's list.
inductor.max_autotune_gemm = True
inductor.max_autotune_gemm_backends = "ATEN,CUTLASS_PLUGIN"
on_gpu = torch.cuda.is_available()
training = TrainingArguments(
    arguments.output,
    max_steps=arguments.steps,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=on_gpu,
    torch_compile=on_gpu,
    use_cpu=not on_gpu,
    ddp_find_unused_parameters=False,
)

quantization = cutlass_backend.CutlassConfig("int4", group_size=arguments.group_size)
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype="bfloat16", quantization_config=quantization, device_map=training.device
)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
trainer = Trainer(model, training, train_dataset=samples)
trainer.train()
trainer.save_model()
