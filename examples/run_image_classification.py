"""Train a sparse concept classifier on a folder of images with a subfolder per class.

python examples/run_image_classification.py --train_dir photos --output_dir out
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser, set_seed

import cb_transformers as cbt


@dataclass
class ModelArguments:
    model_name_or_path: str = field(
        default="google/siglip-base-patch16-224", metadata={"help": "The Hub name or folder of CLIP or SigLIP."}
    )
    concepts_file: str | None = field(default=None, metadata={"help": "By default concepts come from captions."})
    concepts_per_image: int = field(default=10, metadata={"help": "The most concepts that are active in an image."})
    gate_temperature: float = field(default=0.5, metadata={"help": "The paper's tau."})


@dataclass
class ImageArguments:
    train_dir: str = field(metadata={"help": "A folder, an archive, a table that lists files, or a Hub data set."})
    validation_dir: str | None = None
    validation_split: str = field(default="validation", metadata={"help": "If `validation_dir` has several."})
    attribute_labels: str | None = field(default=None, metadata={"help": "A table of labels for the concepts."})


def main() -> None:
    parser = HfArgumentParser((ModelArguments, ImageArguments, cbt.CBTrainingArguments))
    model_args, data_args, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    train, validation = cbt.load_pictures(data_args.train_dir, attribute_labels=data_args.attribute_labels), None
    if data_args.validation_dir:
        validation = cbt.load_pictures(data_args.validation_dir, split=data_args.validation_split)
    if model_args.concepts_file:
        concepts = cbt.ConceptSet.load(model_args.concepts_file)
    else:
        concepts = cbt.propose_concepts(train, encoder=model_args.model_name_or_path, seed=args.seed)
    train = cbt.score_captions(train, concepts, seed=args.seed)
    model = cbt.VIRALForImageClassification.from_backbone(
        model_args.model_name_or_path,
        concepts,
        labels=sorted(train.unique("label")),
        concepts_per_image=model_args.concepts_per_image,
        gate_temperature=model_args.gate_temperature,
    )

    trainer = cbt.CBTrainer(model, args, train_dataset=train, eval_dataset=validation)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if validation is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
