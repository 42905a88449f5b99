"""Configs that transformers 5 has saved again, as every quantizer built on it does."""

from mlxq.checkpoint.readers.encoded import Settings


def with_older_names(config: Settings) -> Settings:
    """The config with renamed fields under their older names too.

    Most of mlx-lm's architectures read only those, and without `rope_theta` some fall back on a default
    in silence.
    """
    if isinstance(text := config.get("text_config"), dict):
        config = config | {"text_config": with_older_names(text)}
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return config
    older = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in older}
    older["num_experts"] = config.get("num_local_experts")
    return config | {key: value for key, value in older.items() if value and config.get(key) is None}
