"""What the package adds to every model: figures, a card, adapters that are checked, and pushing to the Hub."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..modeling.checkpoints import finish_save, hub_keywords, naming_damage, staged_save, stale_files
from ..modeling.configuration_concepts import is_hub_name
from ..modeling.modeling_concepts import PUSH_KEYWORDS, ConceptTaskModel, check_save_keywords
from .adapters import Origin, open_adapter, saved_base, weights_checksum, write_base
from .card import CARD, model_card, over_card


class ConceptModel(ConceptTaskModel):
    """The base class of the package's models. The code that is saved with a model has only its parent."""

    # For the model card.
    pipeline_tag: str
    card_summary: str
    card_limits: tuple[str, ...]
    origin: Origin | None = None

    def card_concept(self) -> str | None:
        """The one that the snippet sets."""
        return self.config.concept_names[int(self.bottleneck.kept.argmax())]

    def card_snippet(self, example: str, concept: str) -> str:
        """The lines that use `model`, given a text and a concept's name as Python literals."""
        raise NotImplementedError

    def record_figures(self, figures: dict[str, dict[str, Any]], source: str) -> None:
        """Note figures, each with a `value`, for the model card. They join the others that were measured on these
        weights, and all lapse when any weight changes."""
        stamp, earlier, noted = self.weights_stamp(), self.config.measured, {}
        if earlier and stamp.items() <= earlier.items():
            noted = {name: {"source": earlier["source"]} | figure for name, figure in earlier["figures"].items()}
        for name, figure in figures.items():
            if "flagged" in figure or not noted.get(name, {}).get("flagged"):  # only an audit lifts a warning
                noted[name] = figure | {"source": source}
        self.config.measured = {"source": source, "figures": noted} | stamp

    def current_figures(self) -> dict[str, Any] | None:
        measured = self.config.measured
        return measured if measured and self.weights_stamp().items() <= measured.items() else None

    def weights_stamp(self) -> dict[str, str]:
        """Checksums of the bottleneck and of the other weights in use."""
        return {"checksum": self._checksum(), "weights": weights_checksum(self, ["original_module"])}

    def _checksum(self) -> str:
        # PEFT's wrapper holds two copies, and passes on the attributes of the one in use.
        checksum, bottleneck = hashlib.sha256(), self.bottleneck.rule.__self__
        for _, tensor in sorted(bottleneck.state_dict().items()):
            checksum.update(b"" if tensor.is_meta else tensor.float().cpu().numpy().tobytes())
        return checksum.hexdigest()[:16]

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load a saved model with its tokenizer or image processor, or an adapter on its base.

        It reads safetensors only, and never a pickle. A checkpoint with missing or damaged tensors is refused.
        """
        source = pretrained_model_name_or_path
        if source is not None and finish_save(os.path.join(source, kwargs.get("subfolder") or "")):
            # `AutoModel` may have read these from the model before.
            kwargs = {name: value for name, value in kwargs.items() if name not in ("adapter_kwargs", "config")}
        with naming_damage(source):
            adapter, source, overruled = open_adapter(source, kwargs)
        loaded = super().from_pretrained(source, *args, **kwargs)
        model, hub_kwargs = loaded[0] if kwargs.get("output_loading_info") else loaded, hub_keywords(kwargs)
        model.config.update(overruled)
        if adapter:
            of_adapter = hub_kwargs | {"revision": (kwargs.get("adapter_kwargs") or {}).get("revision")}
            model.processing_class = model.find_processor(adapter, of_adapter) or model.processing_class
        if source is not None and not kwargs.get("variant"):
            model.origin = Origin.of(model, model.name_or_path, hub_kwargs)
        if (measured := model.config.measured) and "weights" not in measured:
            # Version 0.1.0 summed up the bottleneck alone, so its figures are taken to be of the weights beside it.
            is_as_saved = not (adapter or kwargs.get("quantization_config"))
            measured["weights"] = model.weights_stamp()["weights"] if is_as_saved else None
        return loaded

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        *,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        card_examples: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        """Write the weights, the config, the tokenizer or image processor, the model's code and a model card.

        An interrupted save leaves the folder's old model whole.

        Args:
            repo_id: The Hub repository that the card names, and that `push_to_hub` pushes to.
            card_examples: Texts to show in the card, which otherwise holds none.
        """
        pushing = {name: kwargs.pop(name) for name in PUSH_KEYWORDS if name in kwargs}
        check_save_keywords("save_pretrained", kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            return
        with saving_with_card(save_directory) as stage:
            self.write_files(stage, repo_id, card_examples, pushing.get("tags") or (), save_directory, **kwargs)
        if push_to_hub:
            repo_id = repo_id or os.path.basename(os.path.abspath(save_directory))
            self.push_to_hub(repo_id, card_examples=card_examples, **pushing, **kwargs)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str | None = None,
        commit_description: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        tags: Sequence[str] | None = None,
        card_examples: Sequence[str] = (),
        **kwargs: Any,
    ) -> Any:
        """Publish what `save_pretrained` writes. The stock method would put a blank card in the place of ours."""
        check_save_keywords("push_to_hub", kwargs)
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        commit = {"commit_message": commit_message or "Upload model", "commit_description": commit_description}
        with tempfile.TemporaryDirectory() as name:
            self.write_files(folder := Path(name), repo_id, card_examples, tags or (), **kwargs)
            names, card = file_names(folder), (folder / CARD).read_text(encoding="utf-8")
            return upload_model(api, folder, names, card, repo_id, revision, private, create_pr=create_pr, **commit)

    def write_files(
        self,
        folder: Path,
        repo_id: str | None = None,
        card_examples: Sequence[str] = (),
        tags: Sequence[str] = (),
        destination: str | os.PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        """The body of a save, into an empty folder whose files are bound for `destination`."""
        if hasattr(self, "peft_config") and not self._hf_peft_config_loaded:
            raise ValueError(
                "This model has PEFT layers inside it, and a plain save of them would not load. "
                "Use `trainer.save_model()`, or call `merge_and_unload()` on the PEFT model and save the result."
            )
        self.write_own_weights(folder, None if repo_id else destination, **kwargs)
        if self._hf_peft_config_loaded:
            if (origin := saved_base(self)) is None:
                raise ValueError(
                    "The weights under this adapter are not those of its saved base, so it would not load as it is. "
                    "Open it with `PeftModel`, call `merge_and_unload()`, and save the result."
                )
            write_base(self, origin, folder, destination, repo_id)
        self.write_companions(folder, repo_id, card_examples, tags)

    def write_own_weights(self, folder: Path, destination: str | os.PathLike | None, **kwargs: Any) -> None:
        """`destination` is None unless the files stay on this machine."""
        self.write_weights(folder, **kwargs)

    def write_companions(
        self, folder: Path, repo_id: str | None = None, card_examples: Sequence[str] = (), tags: Sequence[str] = ()
    ) -> None:
        """The tokenizer or image processor, and the card."""
        self.write_processor(folder)
        tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags)]
        (folder / CARD).write_bytes(model_card(self, repo_id, card_examples, tags).encode())


def model_name(model: Any) -> str:
    """Its name on the Hub, or that of its folder without the path."""
    source = model.name_or_path
    return source if is_hub_name(source) else Path(source).resolve().name if source else "model"


@contextmanager
def saving_with_card(folder: str | os.PathLike) -> Iterator[Path]:
    """`staged_save`, which keeps a card that the user wrote or edited."""
    with staged_save(folder) as stage:
        yield stage
        if Path(folder, CARD).exists():
            # Bytes that are not UTF-8, and the ends of lines, stay as they are.
            old, new = (Path(each, CARD).read_bytes().decode(errors="surrogateescape") for each in (folder, stage))
            (stage / CARD).write_bytes(over_card(old, new, folder).encode(errors="surrogateescape"))


def file_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def upload_model(
    api: HfApi,
    folder: Path,
    names: Collection[str],
    card: str,
    repo_id: str,
    revision: str | None,
    private: bool | None,
    **commit: Any,
) -> Any:
    """Upload these files of `folder` and no others, in one commit that also drops what an earlier model left.

    A card that a person wrote or edited on the Hub stays.
    """
    if revision is not None and not revision.startswith("refs/pr") and not commit.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    repo = api.model_info(repo_id, revision=revision)
    if private and not repo.private:
        raise ValueError(
            f"{repo_id} is public already, so nothing was pushed. Make it private, or choose another name."
        )
    present = [file.rfilename for file in repo.siblings or ()]
    if CARD in present:
        # By its commit, so that a failed download cannot be answered with an older copy from the cache.
        theirs = (
            Path(api.hf_hub_download(repo_id, CARD, revision=repo.sha)).read_bytes().decode(errors="surrogateescape")
        )
        card = over_card(theirs, card, repo_id)
    operations: list[Any] = [
        CommitOperationAdd(CARD, card.encode(errors="surrogateescape")),
        *(CommitOperationAdd(name, folder / name) for name in names if name != CARD),
        *map(CommitOperationDelete, stale_files(present, list(names))),
    ]
    return api.create_commit(repo_id, operations, revision=revision, **commit)
