import json
import tempfile

from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM

import cb_transformers as cbt

from .. import tiny, tiny_vision
from . import FOLDER, interface, outputs, write_json

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def edited(model):
    tiny.scrambled(model).remove_concepts(model.config.concept_names[1])
    return model


folder = FOLDER / cbt.__version__
folder.mkdir()
shared = {"processing_class": tiny.tokenizer()}
for recipe in ("default", "published"):
    models = {
        "classifier": cbt.CBLLMForSequenceClassification.from_backbone(
            tiny.backbone("bert", **SMALL), tiny.CONCEPTS, tiny.LABELS, recipe=recipe, **shared
        ),
        "language-model": cbt.CBLLMForCausalLM.from_backbone(
            tiny.backbone("gpt2", AutoModelForCausalLM, **SMALL),
            tiny.CONCEPTS,
            recipe=recipe,
            max_seq_length=16,
            **shared,
        ),
        "pictures": tiny_vision.classifier(recipe=recipe),
    }
    for name, model in models.items():
        edited(model).save_pretrained(folder / f"{name}-{recipe}")

with tempfile.TemporaryDirectory() as scratch:
    args = tiny.arguments(scratch, max_steps=3, learning_rate=0.05, save_adapter=True)
    base = AutoModel.from_pretrained(folder / "language-model-default")
    trainer = cbt.CBTrainer(base, args, train_dataset=tiny.topic_data(), peft_config=LoraConfig(r=2))
    trainer.train()
    trainer.save_model(str(folder / "adapter"))

write_json(
    folder / "outputs.json", {path.name: outputs(AutoModel.from_pretrained(path)) for path in sorted(folder.iterdir())}
)
write_json(folder / "interface.json", interface())
cbt.ConceptSet({"a": [{"name": "no", "description": "It says no."}, "1984"], "b": ["1984"]}).save(
    folder / "concepts.yaml"
)
config = folder / "adapter" / "adapter_config.json"
write_json(config, json.loads(config.read_text()) | {"base_model_name_or_path": "language-model-default"})
# The installed classes load these, so the copies of the code and the cards only take room.
for path in [*folder.glob("*/*.py"), *folder.glob("*/README.md")]:
    path.unlink()
