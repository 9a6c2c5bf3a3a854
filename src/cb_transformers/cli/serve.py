"""`cb-transformers app`."""

import signal
from importlib.util import find_spec
from typing import Annotated

import typer

from ..models.configuration_concepts import ConceptConfig
from . import options as o
from .models import load_config, load_model
from .output import plain_errors


@plain_errors()
def serve(
    model: Annotated[str, typer.Argument(help="A trained model's folder or Hub name.")],
    host: Annotated[str, o.option(None, "The address to listen on. Any but loopback needs a login.")] = "127.0.0.1",
    port: Annotated[int | None, o.option(None, "By default 7860, or the next free one.", min=1, max=65535)] = None,
    share: Annotated[bool, o.option(None, "Also open a link with a login, through Gradio.", "--share")] = False,
    device: o.Device = None,
) -> None:
    """Try a model in the browser: see its concepts, move one, and watch the answer change.

    A login's password is printed, or taken from CB_TRANSFORMERS_APP_PASSWORD.
    """
    if find_spec("gradio") is None:
        raise ImportError("The app needs Gradio: pip install 'cb-transformers[app]'")
    from ..app import launch

    load_config(model, ConceptConfig, "model")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` removes the uploads too
    launch(load_model(model, device), host, port, share)
