"""The stock I-JEPA model, with the mean of its patch tokens as `pooler_output`.

This file is copied into every export and loaded with `trust_remote_code=True`.
"""

from typing import Any

from transformers import IJepaModel
from transformers.modeling_outputs import BaseModelOutputWithPooling


class PooledIJepaModel(IJepaModel):
    def forward(self, pixel_values: Any = None, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        stock = super().forward(pixel_values, *args, return_dict=True, **kwargs)
        pooled = BaseModelOutputWithPooling(**{**stock, "pooler_output": stock.last_hidden_state.mean(dim=1)})
        return pooled.to_tuple() if return_dict is False else pooled


try:
    from transformers import conversion_mapping
except ImportError:
    pass  # transformers 4 reads the weights under the names that they have on disk.
else:
    # transformers 5 renames weights on loading, but only for the classes that it has been told about.
    if renaming := conversion_mapping.get_checkpoint_conversion_mapping("IJepaModel"):
        conversion_mapping.register_checkpoint_conversion_mapping("PooledIJepaModel", renaming, overwrite=True)
