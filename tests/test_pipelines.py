import pytest
import torch
import transformers

import cb_transformers as cbt

from . import tiny
from . import tiny_vision as vision

CASES = {
    "text-classification": (tiny.classifier, tiny.TEXTS, tiny.batch, {"sky": 9}),
    "image-classification": (
        vision.classifier,
        [vision.picture(label, 99) for label in vision.CLASSES],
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
    assert best_scores(cbt.pipeline(model=model, intervene=intervene)(inputs)) == pytest.approx(changed, abs=1e-4)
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


def test_another_task_or_a_plain_model_is_refused():
    with pytest.raises(ValueError, match="is 'text-classification', not 'text-generation'"):
        cbt.pipeline("text-generation", tiny.classifier())
    with pytest.raises(TypeError, match="BertModel"):
        cbt.pipeline("text-classification", tiny.backbone("bert"))
    with pytest.raises(ValueError, match="one mapping for all"):
        cbt.pipeline(model=tiny.language_model())("the", intervene=torch.zeros(1, 3))
