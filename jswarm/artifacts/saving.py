"""`save` and `load`, for every kind of model."""

import os
from typing import Any

from jswarm.artifacts import storage
from jswarm.artifacts.folder_model import FolderModel
from jswarm.artifacts.storage import Loaded
from jswarm.models.network import Keywords


def save(path: str | os.PathLike[str], model: Any, variables: Any = None, metadata: Any = None) -> None:
    """Writes a model, pruned or not, to one safetensors file. A failure leaves an earlier file as it was.

    Args:
        path: Where to write, such as "model.safetensors".
        model: What `train`, `prune`, `train_and_prune` or `load` returned, which is kept with its keyword arguments;
            a fitted estimator, which is kept with its encoding; an NNX module; or a linen module or a function.
        variables: For a model that holds no weights.
        metadata: Anything that JSON can hold; `load` gives it back.

    >>> jswarm.save("line.safetensors", lambda w, x: w * x, jnp.float32(3), metadata={"unit": "m"})
    """
    if metadata is None and isinstance(model, Loaded):
        metadata = model.metadata
    fitted = fitted_model(model)
    about = None if fitted is None else {"kind": fitted.kind, "about": fitted.about()}
    storage.save(path, model, variables, metadata, about)


def load(
    path: str | os.PathLike[str],
    model: Any = None,
    example: Any = None,
    *,
    like: Any = None,
    train_kwargs: Keywords | None = None,
    eval_kwargs: Keywords | None = None,
) -> Loaded:
    """Reads what `save` wrote, as a `Trained` that also unpacks as `model, variables, metadata`.

    Args:
        path: The file.
        model: Not needed for a built-in model. Otherwise the original, unpruned module or function; for linen, its
            class will do if its settings are plain values.
        example: A batch of inputs, with which every shape is checked against `model`. Without it a linen module
            is checked by its class name and its whole-number settings, and by Flax on the first call.
        like: Parameters of the same structure and any shapes, if that has classes of its own, as Equinox's has.
        train_kwargs: Arguments that a file cannot hold, such as functions. So too `eval_kwargs`.

    >>> jswarm.save("line.safetensors", line := lambda w, x: w * x, jnp.float32(3))
    >>> print(jswarm.load("line.safetensors", line).predict(2.0))
    6.0
    """
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder: open one from `jswarm fit` with TableModel.load or ImageModel.load")
    loaded = storage.load(path, model, example, like, train_kwargs=train_kwargs, eval_kwargs=eval_kwargs)
    if loaded.fitted is None:
        return loaded
    # These bring pandas and Pillow, which a plain model does not need.
    from jswarm.artifacts.image_model import ImageModel
    from jswarm.artifacts.table_model import TableModel

    kinds: dict[str, Any] = {kind.kind: kind for kind in (TableModel, ImageModel)}
    with storage.FORMAT.reading(path):
        kind, about = kinds[loaded.fitted["kind"]], loaded.fitted["about"]
    return loaded.replace(fitted=kind.of(loaded.model, loaded.variables, about, path))


def fitted_model(model: Any) -> FolderModel | None:
    """The `TableModel` or `ImageModel` that `model` is or holds, or None."""
    if isinstance(model, Loaded):
        return model.fitted
    model = getattr(model, "model_", model)
    return model if isinstance(model, FolderModel) else None
