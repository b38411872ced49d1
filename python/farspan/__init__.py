"""Train one transformer on machines that are unequal and far apart.

For the trainer, see `farspan --help`. The names below bring its techniques to your own models.
"""

from importlib import import_module

_EXPORTS = {
    "_shard": ["shard", "clip_grad_norm_"],
    "_trainer": ["shard_trainer"],
    "_saving": ["save", "load", "full_state_dict"],
    "_collectives": ["all_reduce", "all_gather", "reduce_scatter", "fp8_hook"],
    "_tensor_parallel": [
        "ColumnParallelLinear",
        "RowParallelLinear",
        "scatter_sequence",
        "gather_sequence",
        "all_gather_sequence",
        "reduce_scatter_sequence",
        "mark_replicated",
    ],
}
__all__ = [name for names in _EXPORTS.values() for name in names]


# Names are imported on first use, so that the command can report a PyTorch mismatch in one line.
def __getattr__(name: str) -> object:
    if name == "lightning":
        return import_module("farspan.lightning")
    for module, names in _EXPORTS.items():
        if name in names:
            import_module("farspan._build").load_extension()
            value = globals()[name] = getattr(import_module(f"farspan.{module}"), name)
            return value
    raise AttributeError(f"module 'farspan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
