"""Publishing a saved folder on the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError

from .model_card import is_unedited
from .saving import CARD, stale_files


def upload_model(api: HfApi, folder: Path, repo_id: str, revision: str | None, **commit: Any) -> Any:
    """In one commit, which also drops what an earlier model left. A card that a person wrote or edited stays."""
    if revision is not None and not revision.startswith("refs/pr") and not commit.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    try:
        card = Path(api.hf_hub_download(repo_id, CARD, revision=revision)).read_text("utf-8", "replace")
    except EntryNotFoundError:
        card = ""
    if card.strip() and not is_unedited(card):
        (folder / CARD).unlink()
    stale = stale_files(api.list_repo_files(repo_id, revision=revision), [path.name for path in folder.iterdir()])
    return api.upload_folder(
        repo_id=repo_id, folder_path=folder, revision=revision, delete_patterns=stale or None, **commit
    )
