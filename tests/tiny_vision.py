"""Tiny random dual encoders and captioners, and colored images that even they can tell apart."""

import numpy as np
import torch
import transformers
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, PreTrainedTokenizerFast

import cb_transformers as cbt
from cb_transformers.labeling.scorers import PairScorer

COLORS = {"cherry": (220, 30, 30), "lime": (30, 200, 40), "sea": (30, 60, 220)}
CLASSES = list(COLORS)
CONCEPTS = ["red skin", "green peel", "blue water", "round shape", "white foam", "thin stem"]
WORDS = sorted({word for concept in CONCEPTS for word in concept.split()})
VOCABULARY = ["<unk>", "<pad>", "<start>", "<end>", *WORDS]
FAMILIES = ["clip", "siglip", "siglip2"]

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 32, "max_position_embeddings": 8, "pad_token_id": 1, "bos_token_id": 2}
TEXT |= {"eos_token_id": 3}
VISION = LAYERS | {"image_size": 16, "patch_size": 8}
SQUARE = {"height": 16, "width": 16}


def tokenizer(**kwargs):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<end>", **kwargs)


def image_processor(family):
    if family == "clip":
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE)
    if family == "siglip2":
        return transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=4)
    return transformers.SiglipImageProcessorPil(size=SQUARE)


def dual_encoder(family="siglip"):
    torch.manual_seed(0)
    extras = {"projection_dim": 24} if family == "clip" else {}
    vision = LAYERS | {"num_patches": 4, "patch_size": 8} if family == "siglip2" else VISION
    return AutoModel.from_config(AutoConfig.for_model(family, text_config=TEXT, vision_config=vision, **extras)).eval()


def save_encoder(folder, family="siglip"):
    for part in (dual_encoder(family), tokenizer(), image_processor(family)):
        part.save_pretrained(folder)
    return str(folder)


def save_captioner(folder, family):
    torch.manual_seed(0)
    if family == "blip":
        text = TEXT | {"max_position_embeddings": 80, "sep_token_id": 3, "encoder_hidden_size": 32}
        sight = VISION | {"initializer_range": 1.0}
        config = AutoConfig.for_model("blip", text_config=text, vision_config=sight, initializer_range=1.0)
        processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(size=SQUARE), tokenizer())
    else:
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})
        template = "<image> {{ messages[0].content[1].text }}"
        processor = transformers.Idefics3Processor(images, tokenizer(), image_seq_len=1, chat_template=template)
        text = TEXT | {"model_type": "llama", "max_position_embeddings": 128, "initializer_range": 1.0}
        text |= {"pad_token_id": 3}
        config = AutoConfig.for_model(
            "idefics3", text_config=text, vision_config=VISION, image_token_id=processor.image_token_id, pad_token_id=3
        )
    model = AutoModelForImageTextToText.from_config(config)
    torch.manual_seed(0)
    # BLIP's own draws differ between versions of torch. With these, the image has the most say.
    for name, weight in model.named_parameters():
        if family == "blip" and weight.ndim > 1:
            weight.data.normal_(std=1 if "patch" in name or "crossattention.output" in name else 0.2)
    no_words = [*range(4), *range(len(VOCABULARY), 32)]
    model.generation_config.begin_suppress_tokens = no_words  # no empty caption
    if family == "blip":  # whose decoder does not read that config
        model.text_decoder.cls.predictions.bias.data[no_words] = -100
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def classifier(family="siglip", concepts=CONCEPTS, **kwargs):
    processor = type("Processor", (), {"tokenizer": tokenizer(), "image_processor": image_processor(family)})()
    settings = kwargs if kwargs.get("recipe") == "published" else {"concepts_per_image": 2} | kwargs
    return cbt.VIRALForImageClassification.from_backbone(
        dual_encoder(family), concepts, CLASSES, processing_class=processor, **settings
    )


def image(label, seed=0, size=(20, 16), spread=30):
    noise = np.random.default_rng([CLASSES.index(label), seed]).integers(-spread, spread, (size[1], size[0], 3))
    return Image.fromarray((COLORS[label] + noise).clip(0, 255).astype(np.uint8))


def typical_image(label):
    """One new image in twenty is too odd for reasons, and which one depends on torch's random weights."""
    return image(label, 99, spread=15)


def image_data(rows=24, seed=0):
    labels = [CLASSES[row % len(CLASSES)] for row in range(rows)]
    images = [image(label, 1000 * seed + row) for row, label in enumerate(labels)]
    return Dataset.from_dict({"image": images, "label": labels}).cast_column("image", ImageFeature())


def save_images(folder, per_class=4, seed=0):
    for label in CLASSES:
        (folder / label).mkdir(parents=True)
        for number in range(per_class):
            image(label, 1000 * seed + number).save(folder / label / f"{label}{number}.png")
    return folder


def batch(model, labels=CLASSES):
    return model.processing_class([typical_image(label) for label in labels], return_tensors="pt")


CAPTIONS = {
    "cherry": "red skin, and a round shape",
    "lime": "it has green peel",
    "sea": "blue water with no white foam",
}


def captioned(data):
    return data.add_column("captions", [[CAPTIONS[label]] for label in data["label"]])


def save_captions(folder):
    lines = [f'{file.parent.name}/{file.name},"{CAPTIONS[file.parent.name]}"' for file in sorted(folder.glob("*/*"))]
    (folder / "captions.csv").write_text("\n".join(["path,caption", *lines]))
    return folder


class WordScorer(PairScorer):
    """A claim entails a concept if it ends with the same words, and denies nothing."""

    batch_size, description = 64, "a count of words"

    def __init__(self):
        self.shortlister, self.pairs = self, []

    def cosines(self, texts, descriptions):
        words = [set(text.rstrip(".").split()) for text in texts]
        return np.array([[len(own & set(each.split())) / 2 for each in descriptions] for own in words])

    def load(self):
        pass

    def _settings(self):
        return "words"

    def _score_batch(self, pairs):
        self.pairs += pairs
        return [
            float(text.split()[-2:] == concept.split()[-2:] and "no" not in text.split()) for text, concept in pairs
        ]
