"""QLoRA with TRL's defaults: a run is killed, and resumes to the losses of one that was not.

Usage: python examples/qlora.py [MODEL]
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

import quantkeep as qk

STEPS, SAVED, KILLED = 4, 2, 3
TEXTS = [f"{n} and {n} make {2 * n}." for n in range(2 * STEPS)]


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **rest):
        if state.global_step == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)


def train(name, folder, resume=False, callbacks=None):
    qk.enable_huggingface_checkpointing()
    torch.manual_seed(0)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, device_map="auto")
    # Among the defaults that stay are bf16=True and gradient checkpointing.
    settings = SFTConfig(
        folder,
        max_steps=STEPS,
        save_steps=SAVED,
        logging_steps=1,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        use_cpu=not torch.accelerator.is_available(),
        report_to=[],
    )
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        peft_config=LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resume)


def in_a_process(*arguments, status=0):
    # A fork spares each run the imports, but an accelerator does not survive one.
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    process = multiprocessing.get_context("fork" if forks else "spawn").Process(
        target=train, args=arguments
    )
    process.start()
    process.join()
    if process.exitcode != status:
        sys.exit(f"The run ended with status {process.exitcode}.")


def losses(folder):
    state = json.loads(Path(folder, f"checkpoint-{STEPS}", "trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        in_a_process(name, whole)
        in_a_process(name, broken, False, [Kill()], status=-signal.SIGKILL)
        print(f"killed in step {KILLED}, leaving {sorted(os.listdir(broken))}")
        in_a_process(name, broken, True)
        print("never stopped:", losses(whole))
        print("resumed:      ", losses(broken))
        print("same losses:", losses(whole) == losses(broken))
