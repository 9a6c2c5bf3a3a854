"""Fine-tune a steerable chat model with QLoRA. Each line of the file has `messages`, and its concept as `label`.

python examples/run_qlora_chat.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --train_file chats.jsonl \
    --output_dir out
"""

from dataclasses import dataclass, field

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, BitsAndBytesConfig, HfArgumentParser, set_seed

import cb_transformers as cbt


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(metadata={"help": "A chat model's Hub name or folder."})
    train_file: str = field(metadata={"help": "JSON Lines with `messages`, or `prompt` and `completion`."})
    lora_rank: int = 16
    message: str = field(default="Tell me something.", metadata={"help": "What to answer, once per concept."})


def main() -> None:
    script, args = HfArgumentParser((ScriptArguments, cbt.CBTrainingArguments)).parse_args_into_dataclasses()
    set_seed(args.seed)

    chats = Dataset.from_json(script.train_file)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float32,
    )
    loading = {"quantization_config": four_bits, "device_map": {"": args.device}}
    loading["dtype"] = four_bits.bnb_4bit_compute_dtype
    concepts = sorted(chats.unique(args.label_column))
    model = cbt.CBLLMForCausalLM.from_backbone(script.model_name_or_path, concepts, **loading)

    lora = LoraConfig(r=script.lora_rank, lora_alpha=2 * script.lora_rank)
    trainer = cbt.CBTrainer(model, args, train_dataset=chats, peft_config=lora)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()  # merged into the dequantized weights, or with --save_adapter the adapter

    if args.should_save:
        model = AutoModel.from_pretrained(args.output_dir, **loading)
        for concept in concepts:
            steps = cbt.stream(model, script.message, intervene=concept, do_sample=True, max_new_tokens=28)
            print(f"{concept!r}: {''.join(step.text for step in steps)!r}")


if __name__ == "__main__":
    main()
