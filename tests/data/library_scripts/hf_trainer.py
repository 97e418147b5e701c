"""A tiny GPT-2 under the Trainer, which writes checkpoints, TensorBoard events and its printed dicts."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
rows = [{"input_ids": row, "labels": row} for row in (torch.arange(64)[:, None] + torch.arange(8)) % 16]
config = GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "out",
    max_steps=60,
    learning_rate=1e-2,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    report_to="tensorboard",
    use_cpu=True,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, eval_dataset=rows[:16])
result = trainer.train()
trainer.save_metrics("train", result.metrics)
