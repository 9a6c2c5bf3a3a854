"""On ToxicChat: the language model's score per text, beside a plain fine-tuned classifier."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.reports.audit_language import language_batches, read_language

from .common import print_table
from .judges import Judge
from .language_models import LanguageModels, language_parser
from .plain import class_logits, plain_classifier
from .text_sets import load_set

LABELS = ["benign", "toxic"]
TOKENS = 96
EPOCHS = 3
# A model that only detects can favor its concepts over its fluency, and needs no calibration.
TRAINING = {"num_train_epochs": EPOCHS, "concept_loss_weight": 3.0, "calibration_samples": 0}


def main() -> None:
    options = language_parser(__doc__).parse_args()
    train = load_set(options.data, "toxicchat", "train", options.rows)
    validation, held_out = (load_set(options.data, "toxicchat", split) for split in ("validation", options.split))
    truth = np.array(held_out["label"]) == LABELS[1]

    models = LanguageModels(options, "toxicchat", train, validation, LABELS, TOKENS, TRAINING)
    ours = read_language(models.ours(), language_batches(models.prepare(held_out))).concepts.log()
    folder = plain_classifier(options.cache, ENGLISH.embedder, train, TOKENS, LABELS, num_train_epochs=EPOCHS)
    plain = Judge(folder, TOKENS)
    theirs = torch.from_numpy(class_logits(plain.model, plain.tokenizer, list(held_out["text"]), TOKENS))

    def aucs(rows: np.ndarray) -> list[float]:
        first, second = (
            roc_auc_score(truth[rows], (each[:, 1] - each[:, 0]).clamp(-99, 99)[rows]) for each in (ours, theirs)
        )
        return [first, second, first - second]

    generator = np.random.default_rng(0)
    draws = [aucs(generator.integers(len(truth), size=len(truth))) for _ in range(500)]
    figures = zip(aucs(np.arange(len(truth))), *np.percentile(draws, [2.5, 97.5], axis=0), strict=True)
    print(f"{len(train)} training rows; {len(truth)} {options.split} rows, of which {truth.sum()} are toxic")
    print_table(
        ["ours", "plain", "difference"], [[f"{value:.3f} ({low:.3f} to {high:.3f})" for value, low, high in figures]]
    )


if __name__ == "__main__":
    main()
