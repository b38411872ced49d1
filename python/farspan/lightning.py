"""A Lightning strategy that shards the model with Farspan."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from farspan._build import load_extension

try:
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import DDPStrategy
except ImportError as error:
    raise ImportError(
        f"farspan.lightning needs Lightning ({error}); run `pip install lightning`"
    ) from error

load_extension()

from farspan._meta import Init  # noqa: E402
from farspan._misuse import check_element_wise  # noqa: E402
from farspan._modules import Units  # noqa: E402
from farspan._optimizer_state import load_whole_state_dict, whole_state_dict  # noqa: E402
from farspan._saving import whole_weights  # noqa: E402
from farspan._shard import adopt, no_sync, shard  # noqa: E402
from farspan._sharding import Sharding, find_sharding, sharding_of  # noqa: E402

__all__ = ["FarspanStrategy"]


class FarspanStrategy(DDPStrategy):
    """Use it in place of "ddp" or "fsdp". Checkpoints stay in Lightning's own format.

    `zero`, `wire`, `units` and `init` are as for `farspan.shard`. With `init`, the model is built
    on the meta device, in `configure_model` or under `trainer.init_module()`.
    """

    def __init__(
        self,
        zero: int = 3,
        wire: str = "exact",
        *,
        units: Units | None = None,
        init: Init | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        for method in ("tensor_init_context", "block_backward_sync", "on_predict_start"):
            if not hasattr(DDPStrategy, method):
                raise ImportError(
                    f"FarspanStrategy needs Strategy.{method}, which Lightning "
                    f"{version('lightning')} lacks; it is tested with Lightning 2.6"
                )
        super().__init__(timeout=timeout)
        self._zero, self._wire, self._init = zero, wire, init
        self._units = None if units is None else list(units)

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _sharding(self) -> Sharding:
        return sharding_of(self._module)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with (
            super().tensor_init_context(empty_init),
            nullcontext() if self._init is None else torch.device("meta"),
        ):
            yield

    def _check(self, trainer: pl.Trainer) -> None:
        if getattr(self.precision_plugin, "scaler", None) is not None:
            raise ValueError(
                "FarspanStrategy cannot be used with precision='16-mixed': the ranks' loss scalers "
                "could disagree on skipping a step, so use 'bf16-mixed'"
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            kinds = {kind.__name__ for kind in type(callback).__mro__}
            if self._zero > 0 and kinds & {"WeightAveraging", "StochasticWeightAveraging"}:
                raise ValueError(
                    f"{type(callback).__name__} averages whole weights, and zero={self._zero} "
                    "leaves each rank only shards; leave it out, or use zero=0"
                )

    def setup(self, trainer: pl.Trainer) -> None:
        self._check(trainer)
        precision, module = self.precision_plugin, self._module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        # The model stays sharded from fit() to test(), and cannot be converted or moved again.
        if find_sharding(module) is None:
            if self._layer_sync is not None:
                self._layer_sync.apply(module)
            precision.convert_module(module)
            if self._init is None:
                self.model_to_device()
            shard(module, self._zero, self._wire, units=self._units, init=self._init)
            module.to(self.root_device)  # nothing moves, but `module.device` follows
        adopt(module, self._zero, self._wire, self._units)
        precision.clip_grad_by_norm = self._clip  # type: ignore[method-assign]
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                check_element_wise(optimizer, self._zero)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Unlike Lightning's, this leaves the shards on their device."""
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator):
            assert plugin is not None
            plugin.teardown()
        self.checkpoint_io.teardown()

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        self._sharding.clip(self.precision_plugin.main_params(optimizer), clip_val)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with no_sync(self._module):
            yield

    def _in_root_unit(self, step: Callable[[], Any]) -> Any:
        """A step need not call the module's forward, whose hooks would unshard the root unit."""
        sharding, output = self._sharding, None
        try:
            sharding.enter(0)
            output = step()
        finally:
            output = sharding.leave(output)
        return output

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        # A manual step runs backward and the optimizer itself, which must be outside every unit.
        return self._in_root_unit(step) if self._module.automatic_optimization else step()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_root_unit(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_root_unit(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_root_unit(partial(super().predict_step, *args, **kwargs))

    def on_predict_start(self) -> None:
        """Lightning evens out the ranks' batches everywhere but in predict()."""
        counts: list[Any] = [None] * self.world_size
        dist.all_gather_object(counts, self._module.trainer.num_predict_batches)
        if self._zero == 3 and any(count != counts[0] for count in counts):
            raise ValueError(
                f"the ranks have {counts} batches to predict, and with zero=3 they must run the "
                "model equally often; pad the data set, or use zero=2"
            )

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return self._init is not None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with whole_weights(self._sharding, self._sharding.indices, self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return whole_state_dict(self._sharding, optimizer, self.is_global_zero)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, whole in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            load_whole_state_dict(self._sharding, optimizer, whole)
