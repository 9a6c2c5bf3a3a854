"""Publishing a saved model on the Hub."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .model_card import over_card
from .saving import CARD, stale_files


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
