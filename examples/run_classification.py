"""Fine-tune a concept bottleneck classifier on a file or a Hub data set.

    python examples/run_classification.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \
        --train_file reviews.csv --concepts_file concepts.yaml --output_dir out
"""

from dataclasses import dataclass, field

from data_arguments import DataArguments
from peft import LoraConfig
from transformers import HfArgumentParser, set_seed

import cb_transformers as cbt


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The backbone's Hub name or folder."})
    concepts_file: str = field(metadata={"help": "A concept per line, or JSON or YAML."})
    scorer: str = field(default="entailment", metadata={"choices": ["entailment", "cosine"]})
    budget: int | None = field(default=None, metadata={"help": "The most clause-concept pairs to score."})
    lora_rank: int = field(default=0, metadata={"help": "Train with LoRA of this rank; 0 trains all weights."})


def main() -> None:
    parser = HfArgumentParser((ModelArguments, DataArguments, cbt.CBTrainingArguments))
    model_args, data_args, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    concepts = cbt.ConceptSet.load(model_args.concepts_file)
    train, validation, labels = data_args.load(args.text_column, args.label_column, concepts.names)
    model = cbt.CBLLMForSequenceClassification.from_backbone(model_args.model_name_or_path, concepts, labels)
    train = cbt.score_clauses(
        train, concepts, scorer=model_args.scorer, budget=model_args.budget, text_column=args.text_column
    )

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
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
