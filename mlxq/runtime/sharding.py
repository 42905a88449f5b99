"""One model across the ranks of `mlx.launch`, by mlx-lm's own `shard` and `pipeline`."""

import mlx.core as mx
import mlx.nn as nn

from mlxq.device import after_reads
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.source.architecture import model_builder
from mlxq.source.facts import Config, text_config
from mlxq.source.opening import OpenedModel
from mlxq.wording import argument, summary


def _tensor_obstacle(
    config: Config, model: nn.Module, trial: nn.Module, group: mx.distributed.Group
) -> str | None:
    """Why the layers cannot be cut across. `trial`, an unquantized twin, shows where the cuts fall."""
    ranks, text = group.size(), text_config(config)
    if not hasattr(model, "shard"):
        return "mlx-lm has no tensor split for its architecture"
    # mlx-lm rounds the count of heads down without a word, and may then compute nonsense.
    if (heads := text.get("num_attention_heads") or ranks) % ranks:
        return f"its {heads} attention heads do not divide by {ranks}"
    shared = text.get("num_key_value_heads") or heads
    if shared % ranks and ranks % shared:
        return f"its {shared} key-value heads do not divide by {ranks}"
    try:
        trial.shard(group)
        trial(mx.zeros((1, 2), mx.int32))
    except Exception as error:
        return f"mlx-lm's tensor split does not fit its shapes ({summary(error, 160)})"
    cut = dict(trial.named_modules())
    for path, module in sorted(model.named_modules(), key=lambda item: item[0]):
        if "scales" in module and path in cut and (width := cut[path].weight.shape[-1]) % module.group_size:
            remedy = "quantize it with a group_size of 32" if width % 32 == 0 else "leave it at 16 bits"
            return (
                f"{path} would have {width} inputs on each, which breaks its groups of {module.group_size} "
                f"({remedy})"
            )
    return None


def _has_pipeline(model: nn.Module) -> bool:
    return hasattr(getattr(model, "model", None), "pipeline")


def _pipeline_obstacle(model: nn.Module, ranks: int) -> str | None:
    if not _has_pipeline(model):
        return "mlx-lm has no pipeline for its architecture"
    if (layers := len(model.model.layers)) < ranks:
        return f"it has only {layers} layers"
    return None


def shard(
    opened: OpenedModel,
    model: nn.Module,
    group: mx.distributed.Group,
    *,
    pipeline: bool,
) -> None:
    """Leave in the lazy `model` only this rank's part: a slice of every layer, or else some whole layers."""
    across, location, config = None, opened.location, opened.config
    if not pipeline:
        trial = model_builder(location.folder, config, opened.trust_remote_code)(config)
        if not (across := _tensor_obstacle(config, model, trial, group)):
            with after_reads():
                model.shard(group)
            return
    if along := _pipeline_obstacle(model, group.size()):
        if not hasattr(model, "shard") and not _has_pipeline(model):
            raise MlxqError(
                f"{location.name} cannot be split between any number of ranks: mlx-lm has neither a tensor "
                "split nor a pipeline for its architecture. Run it on one machine, without mlx.launch."
            )
        if across:
            advice = f"{across}, and {along}. Use another number of ranks, or one."
        elif hasattr(model, "shard"):
            advice = f"{along}. Leave out {argument('pipeline', True)}."
        else:
            advice = f"{along}. Use fewer ranks."
        raise MlxqError(f"{location.name} cannot be split between {group.size()} ranks: {advice}")
    if across and group.rank() == 0:
        notice(f"Each rank takes whole layers of {location.name}, since {across}.")
    model.model.pipeline(group)
