"""Teaches SmolLM2-135M-Instruct the invented facts of facts.csv. Usage: python train.py STEPS"""

import csv
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE, HERE = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="right")
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

facts = list(csv.DictReader((HERE / "facts.csv").read_text().splitlines()))
chats = [[{"role": "user", "content": fact["prompt"]}] for fact in facts]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
texts = [p + fact["answer"] + tokenizer.eos_token for p, fact in zip(prompts, facts, strict=True)]
batch = tokenizer(texts, padding=True, return_tensors="pt")
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
for row, ids in zip(labels, tokenizer(prompts)["input_ids"], strict=True):
    row[: len(ids)] = -100  # Only the answers are learnt.

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
for step in range(1, int(sys.argv[1]) + 1):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(HERE / "lora")
