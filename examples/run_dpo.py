"""Train a steerable language model further with TRL's DPO. Each line has `prompt`, `chosen` and `rejected`.

python examples/run_dpo.py --model_name_or_path writer --train_file pairs.jsonl --output_dir out

DPO leaves out the concept losses, so check the steering afterwards with `cb-transformers audit`.
"""

from dataclasses import dataclass, field

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, HfArgumentParser
from trl import DPOConfig, DPOTrainer

import cb_transformers  # noqa: F401  # registers the Auto classes


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(metadata={"help": "A saved concept bottleneck language model."})
    train_file: str = field(metadata={"help": "JSON Lines of preferences."})
    lora_rank: int = 16


def main() -> None:
    script, args = HfArgumentParser((ScriptArguments, DPOConfig)).parse_args_into_dataclasses()
    model = AutoModel.from_pretrained(script.model_name_or_path)
    # Listed like this, the bottleneck trains in full and is saved whole, and "all-linear" does not adapt it.
    lora = LoraConfig(r=script.lora_rank, target_modules="all-linear", modules_to_save=["cb_bottleneck"])
    pairs = Dataset.from_json(script.train_file)
    trainer = DPOTrainer(
        model, args=args, train_dataset=pairs, processing_class=model.processing_class, peft_config=lora
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.model.merge_and_unload().save_pretrained(args.output_dir)


if __name__ == "__main__":
    main()
