import json

import pandas as pd
import pytest
import torch
import transformers

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision
from ..processes import forked

CASES = {
    "text-classification": (tiny.classifier, tiny.TEXTS, tiny.batch, {"sky": 9}),
    "image-classification": (
        vision.classifier,
        [vision.typical_image(label) for label in vision.CLASSES],
        vision.batch,
        {"thin stem": 9},
    ),
}


def best_scores(results):
    return [(each[0] if isinstance(each, list) else each)["score"] for each in results]


@pytest.mark.parametrize("task", CASES)
def test_a_classifiers_pipeline_intervenes_and_the_stock_one_predicts(task, tmp_path):
    build, inputs, batch, intervene = CASES[task]
    (model := tiny.scrambled(build())).save_pretrained(tmp_path)
    plain, changed = (
        model(**batch(model), intervene=each).logits.softmax(-1).amax(1).tolist() for each in (None, intervene)
    )
    assert plain != pytest.approx(changed, abs=1e-3)
    pipe = cbt.pipeline(task, str(tmp_path))
    assert best_scores(pipe(inputs, intervene=intervene, batch_size=2)) == pytest.approx(changed, abs=1e-4)
    assert best_scores(pipe(inputs)) == pytest.approx(plain, abs=1e-4)
    built_with = cbt.pipeline(model, intervene=intervene)
    assert best_scores(built_with(inputs, intervene=None)) == pytest.approx(plain, abs=1e-4)
    assert best_scores(built_with(tuple(inputs))) == pytest.approx(changed, abs=1e-4)
    assert best_scores(transformers.pipeline(task, str(tmp_path))(inputs)) == pytest.approx(plain, abs=1e-4)
    with pytest.raises(ValueError, match="one mapping for all"):
        pipe(inputs, intervene=[intervene] * 3)
    if task == "image-classification":
        with pytest.raises(TypeError, match="intervene"):
            transformers.pipeline(task, str(tmp_path))(inputs, intervene=intervene)


@pytest.mark.parametrize("pipeline", [cbt.pipeline, transformers.pipeline])
def test_a_generation_pipeline_steers(pipeline, tmp_path):
    (model := tiny.scrambled(tiny.language_model())).save_pretrained(tmp_path)
    settings = {"max_new_tokens": 4, "do_sample": False}
    plain, steered = (
        model.generate(**tiny.batch(model, ["the"]), intervene=each, **settings) for each in (None, {"sky": -9})
    )
    assert not torch.equal(plain, steered)
    [found] = pipeline("text-generation", str(tmp_path))("the", intervene={"sky": -9}, return_tensors=True, **settings)
    assert found["generated_token_ids"] == steered[0].tolist()
    steering = pipeline("text-generation", str(tmp_path), intervene={"sky": -9})
    [found] = steering("the", intervene=None, return_tensors=True, **settings)
    assert found["generated_token_ids"] == plain[0].tolist()


def test_another_task_or_a_plain_model_is_refused():
    with pytest.raises(ValueError, match="is 'text-classification', not 'text-generation'"):
        cbt.pipeline("text-generation", tiny.classifier())
    with pytest.raises(TypeError, match="BertModel"):
        cbt.pipeline("text-classification", tiny.backbone("bert"))
    with pytest.raises(ValueError, match="one mapping for all"):
        cbt.pipeline(model=tiny.language_model())("the", intervene=torch.zeros(1, 3))


def test_the_stock_text_pipeline_intervenes(tmp_path):
    (model := tiny.scrambled(tiny.classifier())).save_pretrained(tmp_path)
    changed = pytest.approx(model(**tiny.batch(model), intervene={"sky": 9}).logits.softmax(-1).amax(1).tolist())
    loaded = transformers.pipeline("text-classification", str(tmp_path), local_files_only=True)
    assert best_scores(loaded(tiny.TEXTS)) != changed
    assert best_scores(loaded(pd.Series(tiny.TEXTS), intervene={"sky": 9})) == changed
    built = transformers.pipeline("sentiment-analysis", model, tokenizer=model.processing_class, intervene={"sky": 9})
    assert best_scores(built(tiny.TEXTS)) == changed


def test_the_stock_text_pipeline_intervenes_with_remote_code_alone(tmp_path):
    (model := tiny.scrambled(tiny.classifier())).save_pretrained(tmp_path / "model")
    script = (
        "import json, sys, transformers; sys.modules['cb_transformers'] = None;"
        "pipe = transformers.pipeline('text-classification', sys.argv[1], trust_remote_code=True);"
        "print(json.dumps(pipe('soup', intervene={'sky': 9})))"
    )
    found = json.loads(forked("-c", script, tmp_path / "model", HF_HOME=str(tmp_path)))
    changed = model(**tiny.batch(model, ["soup"]), intervene={"sky": 9}).logits.softmax(-1).max().item()
    assert best_scores(found) == pytest.approx([changed])


def test_other_models_keep_the_stock_class(encoder):
    assert type(transformers.pipeline("text-classification", encoder)) is transformers.TextClassificationPipeline


@pytest.mark.parametrize("task", CASES)
def test_a_multi_label_pipeline_gives_the_labels_that_pass_their_thresholds(task):
    build, inputs, batch, _ = CASES[task]
    model = tiny.scrambled(build(problem_type="multi_label_classification"))
    scores, names = model(**batch(model)).logits.sigmoid()[0].detach(), model.config.class_names
    pipe, weakest = cbt.pipeline(model), int(scores.argmin())
    model.bottleneck.thresholds.fill_(1)
    assert pipe(inputs, batch_size=2) == [[]] * 3
    model.bottleneck.thresholds[weakest] = scores[weakest] * 0.99
    [found] = pipe(inputs[0])
    assert (found["label"], found["score"]) == (names[weakest], pytest.approx(scores[weakest].item(), abs=1e-4))
    assert len(pipe(inputs[0], top_k=2)) == 2


@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model, vision.classifier])
def test_no_keyword_is_ignored_and_no_input_gives_no_result(build):
    model = build()
    given = vision.typical_image("sea") if build is vision.classifier else "soup"
    assert cbt.pipeline(model)([]) == []
    for keyword in ({"intervention": "sky"}, {"exclusive": False}, {"device_map": "cpu"}, {"revision": "v2"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(keyword))):
            cbt.pipeline(model, **keyword)(given)
        with pytest.raises((TypeError, ValueError), match=next(iter(keyword))):
            cbt.pipeline(model)(given, **keyword)
