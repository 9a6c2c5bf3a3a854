"""Fine-tune a steerable language model on a file or a Hub data set, whose labels become its concepts.

python examples/run_clm.py --model_name_or_path distilbert/distilgpt2 --train_file news.jsonl --output_dir out
"""

import math
from dataclasses import dataclass, field

from data_arguments import DataArguments
from peft import LoraConfig
from transformers import AutoModel, AutoTokenizer, HfArgumentParser, set_seed

import cb_transformers as cbt


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The backbone's Hub name or folder."})
    lora_rank: int = field(default=16, metadata={"help": "Train with LoRA of this rank; 0 trains all weights."})
    prompt: str = field(default="", metadata={"help": "What to continue, once per concept, after training."})


def main() -> None:
    parser = HfArgumentParser((ModelArguments, DataArguments, cbt.CBTrainingArguments))
    model_args, data_args, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    train, validation, topics = data_args.load(args.text_column, args.label_column)
    model = cbt.CBLLMForCausalLM.from_backbone(model_args.model_name_or_path, topics)

    rank = model_args.lora_rank
    trainer = cbt.CBTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=validation,
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank) if rank else None,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if validation is not None:
        metrics = trainer.evaluate()
        metrics["eval_perplexity"] = math.exp(metrics["eval_task_loss"])
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)

    if args.should_save:
        model = AutoModel.from_pretrained(args.output_dir).to(args.device)
        tokenizer = AutoTokenizer.from_pretrained(args.output_dir)
        prompt = tokenizer(model_args.prompt, return_tensors="pt").to(args.device)
        for concept in model.config.concept_names:
            tokens = model.generate(**prompt, intervene=concept, do_sample=True, max_new_tokens=28)
            print(f"{concept!r}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
