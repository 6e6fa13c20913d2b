"""Loads a `transformers` model or a PEFT adapter as a `TaskNetwork`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from casper_jax.pretrained.inputs import read_inputs
from casper_jax.pretrained.models import TransformersModel
from casper_jax.pretrained.output_check import PretrainedOutputCheck
from casper_jax.store import weight_files
from casper_jax.store.sources import MIN_INPUT_COUNT, TaskNetwork
from continual_jax.backbones.files import ModelFiles
from continual_jax.errors import require


def load_pretrained(
    model: str | Path,
    start: str | Path | None = None,
    inputs: str | Path | Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> TaskNetwork:
    """Loads a fine-tune or an adapter, with its auxiliary files.

    Args:
      model: a `transformers` or PEFT directory, or a name on Hugging Face.
      start: the directory or name of the model that it was trained from. The store holds only a
        reference to it. For an adapter, the default is the base model in its config.
      inputs: a file with a typical text on each line, a directory of typical images, or a list of
        texts or images. Without `inputs` or `tolerance`, the weights are stored losslessly.
      tolerance: the maximum relative error of the outputs. By default a classifier's decisions are
        preserved, and an embedding or a score may change by 0.05.

    Returns:
      A `TaskNetwork` for `Cascade.add_many`.
    """
    tensors, metadata, files = weight_files.read_weights(model)
    adapter_config, output_check = metadata.get(weight_files.ADAPTER_CONFIG), None
    if inputs is not None:
        require(
            adapter_config or weight_files.MODEL_CONFIG in files,
            f"{model} has no config.json: give --apply",
        )
        source = (
            (start or adapter_config.get("base_model_name_or_path")) if adapter_config else model
        )
        require(source, f"the adapter {model} names no base: give it as --start")
        pretrained_model = TransformersModel(ModelFiles(str(source)), tensors, adapter_config)
        items = read_inputs(inputs, pretrained_model.backbone)
        require(
            len(items) >= MIN_INPUT_COUNT,
            f"give {MIN_INPUT_COUNT} distinct inputs, not {len(items)}",
        )
        output_check = PretrainedOutputCheck(pretrained_model, tensors, items, tolerance)
    start = None if adapter_config else start  # An adapter shares no tensor with its base.
    return TaskNetwork(
        tensors,
        start=start,
        tolerance=tolerance,
        metadata=metadata,
        files=files,
        outputs=output_check,
    )
