"""Each scorer reads a model as its makers meant it to be read."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import pre_tokenizers

import cb_transformers as cbt

from .. import tiny

DESCRIPTIONS = ["ball and goal", "soup"]


def scores(scorer, texts=tiny.TEXTS, descriptions=DESCRIPTIONS):
    return scorer.score(texts, descriptions, np.ones((len(texts), len(descriptions)), dtype=bool))


@pytest.mark.parametrize(
    ("prompts", "default", "before_text", "before_description"),
    [
        ({}, None, "", ""),
        ({"query": "star ", "document": "wind "}, None, "wind ", "star "),
        ({"query": "star ", "passage": "wind "}, None, "wind ", "star "),
        ({"query": "star "}, "query", "", "star "),
        ({"similarity": "oven "}, "similarity", "oven ", "oven "),
    ],
)
@torch.no_grad()
def test_cosines_use_the_models_pooling_and_prompts(
    prompts, default, before_text, before_description, encoder, tmp_path
):
    saved = SentenceTransformer(str(encoder), prompts=prompts, default_prompt_name=default, local_files_only=True)
    saved[1] = type(saved[1])(32, "cls")
    saved.save(str(tmp_path), create_model_card=False)

    def first_states(prompt, texts):
        batch = saved.tokenizer([prompt + text for text in texts], padding=True, return_tensors="pt")
        return torch.nn.functional.normalize(saved.transformers_model.eval()(**batch).last_hidden_state[:, 0])

    expected = first_states(before_text, tiny.TEXTS) @ first_states(before_description, DESCRIPTIONS).T
    found = cbt.CosineScorer(tmp_path, dtype=torch.float32).cosines(tiny.TEXTS, DESCRIPTIONS)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_model_whose_cosines_are_all_high_still_tells_concepts_apart():
    scorer = cbt.CosineScorer("intfloat/e5-small-v2")
    texts = ["The waiter shouted at us and ignored our table.", "Shares fell after the bank cut its forecast."]
    statements = ["The waiter was rude.", "The stock market dropped."]
    assert scorer.cosines(texts, statements).min() > 0.6
    found = scores(scorer, texts, statements)
    assert found.diagonal().min() > 0.7
    assert np.fliplr(found).diagonal().max() < 0.3

    food = ["The food was bad.", "The food was terrible.", "The waiter was rude."]
    assert (scorer.likeness(food[:1], food[1:]) > 0.8).tolist() == [[True, False]]
    scorer.present_at = 0.5
    with pytest.raises(ValueError, match="every concept would be present"):
        scores(scorer)


def test_the_default_models_score_is_twice_its_cosine_and_it_reads_all_that_it_can():
    scorer, texts = cbt.CosineScorer(), ["Tomato soup.", "Thin soup, cold bread.", "A late goal."]
    np.testing.assert_allclose(scores(scorer, texts), (2 * scorer.cosines(texts, DESCRIPTIONS)).clip(0, 1), atol=1e-6)
    assert scorer.model.max_seq_length == 512


def test_an_end_token_in_a_text_or_description_does_not_stop_bart(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    transformers.RobertaTokenizer(vocab={each: i for i, each in enumerate(pieces)}, merges=[]).save_pretrained(
        tmp_path
    )
    config = transformers.BartConfig(
        vocab_size=len(pieces), d_model=16, encoder_layers=1, decoder_layers=1, id2label={0: "other", 1: "entailment"}
    )
    transformers.BartForSequenceClassification(config).save_pretrained(tmp_path)
    assert np.isfinite(scores(cbt.EntailmentScorer(tmp_path), ["<s>9</s> 7", "tea"], ["Cheap.", "Has </s>."])).all()


@pytest.mark.parametrize("kind", [cbt.CosineScorer, cbt.EntailmentScorer])
def test_no_special_token_reaches_a_model_from_a_text(kind, encoder):
    scorer, seen = kind(encoder), []
    model = getattr(scorer.model, "transformers_model", scorer.model)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: seen.extend(ids[0].flatten().tolist()))
    scores(scorer, ["soup <end> rain"], ["<end> ball"])
    assert tiny.VOCABULARY.index("rain") in seen
    assert tiny.END not in seen


@torch.no_grad()
def test_an_entailment_model_with_one_output_is_read_by_its_sigmoid(tmp_path):
    auto_class = transformers.AutoModelForSequenceClassification
    scorer = cbt.EntailmentScorer(tiny.save_backbone(tmp_path, "bert", auto_class, id2label={0: "entailment"}))
    scorer.tokenizer.pad_token = "<pad>"
    logit = scorer.model(**scorer.tokenizer("rain", "soup", return_tensors="pt")).logits.float()
    assert scores(scorer, ["rain"], ["soup"]).item() == pytest.approx(logit.sigmoid().item(), abs=1e-2)
