"""Layouts built by hand, for tests that need shapes and no model."""

from dataclasses import replace

from mlxq.layout import Layout, ModuleInfo, TensorInfo
from mlxq.recipe import Plan, make_plan, read_recipe


def decoder(layers=4, experts=0, *, tied=False, fused=False, width=128, root="model", embed="embed_tokens"):
    modules = [ModuleInfo(f"{root}.{embed}", (512, width), role="embedding", tied=tied)]
    others = [TensorInfo(f"{root}.norm.weight", width, 2 * width)]
    square = (width, width)
    for layer in range(layers):
        block = f"{root}.layers.{layer}"
        for name in ("qkv", "o") if fused else "qkvo":
            modules.append(ModuleInfo(f"{block}.self_attn.{name}_proj", square, role="attention"))
        if experts:
            modules.append(ModuleInfo(f"{block}.mlp.gate", (experts, width), role="router"))
        for name in ("gate_proj", "up_proj", "down_proj"):
            if experts:
                modules.append(
                    ModuleInfo(f"{block}.mlp.switch_mlp.{name}", (experts, *square), role="experts")
                )
            else:
                modules.append(ModuleInfo(f"{block}.mlp.{name}", square, role="mlp"))
        others.append(TensorInfo(f"{block}.input_layernorm.weight", width, 2 * width))
    if not tied:
        modules.append(ModuleInfo("lm_head", (512, width), role="head"))
    return Layout(tuple(modules), tuple(others))


def changed(layout, word, **fields) -> Layout:
    """`layout` with `fields` set on each module whose path holds `word`."""
    modules = tuple(replace(m, **fields) if word in m.path else m for m in layout.modules)
    return replace(layout, modules=modules)


def planned(recipe, layout) -> Plan:
    return make_plan(read_recipe(recipe), layout)


def bits(plan) -> dict[str, int]:
    """The bits of each quantized module."""
    return {row.module.path: row.grid.bits for row in plan.rows if row.grid}


def row_of(plan, path):
    return next(row for row in plan.rows if row.module.path.endswith(path))
