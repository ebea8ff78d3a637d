"""Describes what sentence-transformers adds to a transformer: prompts before, Dense layers after.

No runtime applies these, so the server does. They are kept in a GGUF's metadata, or beside an IR.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.gguf_header import read_gguf

STEPS_FILE, STEPS_KEY = "encoder_steps.json", "modelkiln.encoder_steps"
Activation = Literal["Identity", "Tanh", "ReLU", "Sigmoid"]


class Dense(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    weights: bytes
    """[outputs, inputs], as little-endian float16."""
    bias: list[float]
    activation: Activation = "Identity"


class EncoderSteps(BaseModel):
    """The steps around an encoder's forward pass. The defaults change nothing."""

    prompts: dict[str, str] = {}
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    pair_template: tuple[str, str, str] | None = None
    """For a decoder that reranks: the text before, between and after a query and a document."""
    dense: list[Dense] = []
    dimensions: int | None = None
    """The length that its vectors are truncated to, if they are."""
    matryoshka: bool = False
    """Whether a request may ask for shorter vectors."""

    @property
    def needs_our_server(self) -> str | None:
        """Names a step that other servers would skip, and so give other numbers; or None."""
        steps = {
            "pair template and scoring head": self.pair_template,
            "Dense layers": self.dense,
            "default prompt": self.default_prompt,
            "lower-casing": self.lower_case,
            "truncate_dim": self.dimensions,
        }
        return next((name for name, step in steps.items() if step), None)


def read_steps(path: Path) -> EncoderSteps:
    """Reads the encoder steps of a GGUF file or an IR folder. Without any, gives the defaults."""
    if not path.is_dir():
        text = read_gguf(path).metadata.get(STEPS_KEY)
    else:
        text = (path / STEPS_FILE).read_bytes() if (path / STEPS_FILE).is_file() else None
    try:
        return EncoderSteps.model_validate_json(text or "{}")
    except ValidationError as error:
        raise GateError(f"the encoder steps of {path} are damaged; export it again") from error
