"""Small models made to leave their experts on disk."""

from contextlib import contextmanager
from unittest.mock import patch

from mlxq.runtime import memory


@contextmanager
def slots_for(share):
    """Within this, a model that loads gets slots for this share of its experts, and at least one a layer."""

    def plan(name, models, settings, tokens, find_experts):
        experts, demand = find_experts(), memory.Demand([], [0] * 4, settings["prefill_step_size"], None)
        assert experts and experts.sizes, "no layer can stay on disk"
        return memory.Memory(int(share * memory.slot_bytes(experts.sizes)) + 1, True, demand, 0, experts)

    with (
        patch("mlxq.runtime.loading.plan_memory", plan),
        patch.object(memory.Memory, "most_tokens", lambda _, n, p=0: n),
    ):
        yield
