"""Spreads actions' advantages over their tokens."""

from __future__ import annotations

import contextlib
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.results import RolloutResult

SHARED = -1
"""The owner of a token that is part of no action."""


def token_advantages(
    rollout: RolloutResult, owners: ArrayLike, mask: ArrayLike | None = None
) -> NDArray[np.float64]:
    """One advantage for each token, where `owners[t]` is an action's index, or -1 for shared.

    An action's tokens get its advantage, shared tokens keep the rollout's, and tokens whose `mask`
    is 0 get 0.
    """
    # SHARED indexes the last entry.
    table = np.array([*rollout.advantages.tolist(), rollout.base_advantage])
    advantages = table[_checked_owners(owners, len(rollout.advantages))]
    if mask is None:
        return advantages
    kept = checked_mask(mask)
    if kept.shape != advantages.shape:
        raise InvalidInputError(f"the mask has shape {kept.shape}, for {len(advantages)} owners")
    return np.where(kept, advantages, 0.0)


def batch_advantages(
    rollouts: Sequence[RolloutResult | float], owners: Sequence[ArrayLike], mask: Any
) -> Any:
    """A float32 (batch, tokens) array like `mask`: a tensor on its device, if it is a tensor.

    A row's owners start at its first column, and may stop where its padding starts. A number in
    place of a result is a plain advantage, for all of that row's tokens.
    """
    kept = checked_mask(mask)
    if kept.ndim != 2 or not len(rollouts) == len(owners) == len(kept):
        raise InvalidInputError(
            f"{len(rollouts)} rollouts and {len(owners)} rows of owners do not fit a mask of shape "
            f"{kept.shape}"
        )
    batch = np.zeros(kept.shape, np.float32)
    for index, (rollout, row_owners) in enumerate(zip(rollouts, owners, strict=True)):
        try:
            _fill(batch[index], rollout, row_owners, kept[index])
        except InvalidInputError as error:
            raise InvalidInputError(f"row {index}: {error}") from None
    return _in_form_of_row(mask, batch) if _is_tensor(mask) else batch


def rows_of(batch: Any) -> Any:
    """A tensor's rows are brought to the host all at once. Any other batch is left as it is."""
    if not _is_tensor(batch):
        return batch
    if batch.is_nested:
        return batch.cpu().unbind()
    batch = batch.detach().cpu()
    return (batch.float() if str(batch.dtype) == "torch.bfloat16" else batch).numpy()


def in_form_of(mask: Any, rows: list[NDArray[np.float32]]) -> Any:
    """The rows as float32 in the mask's kind of container, and for tensors on its device."""
    if getattr(mask, "ndim", 1) == 1:
        return list(map(_in_form_of_row, mask, rows))
    if _is_tensor(mask) and mask.is_nested:
        nested = sys.modules["torch"].nested.as_nested_tensor
        return nested(list(map(_in_form_of_row, mask.unbind(), rows)), layout=mask.layout)
    return _in_form_of_row(mask, np.array(rows, np.float32).reshape(np.shape(mask)))


def checked_mask(mask: Any) -> NDArray[np.bool_]:
    if type(mask) is list:  # an agent's is long, and NumPy reads bytes ten times as fast
        with contextlib.suppress(TypeError, ValueError):
            mask = bytearray(mask)
    array = _array(mask.float() if _is_tensor(mask) else mask, "mask")  # NumPy has no bfloat16
    kept: NDArray[np.bool_] = array == 1
    if np.count_nonzero(kept) != np.count_nonzero(array):
        raise InvalidInputError("a mask holds only 0 and 1")
    return kept


def checked_integers(values: Any, name: str) -> NDArray[np.int64]:
    if type(values) is list and values and type(values[0]) is int:  # struct is faster than NumPy
        with contextlib.suppress(struct.error):
            return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)
    array = _array(values, name)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInputError(
            f"{name} must be one row of integers, not {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.int64, copy=False)


def _in_form_of_row(mask: Any, advantages: NDArray[np.float32]) -> Any:
    if _is_tensor(mask):
        return sys.modules["torch"].from_numpy(advantages).to(mask.device)
    return advantages.tolist() if isinstance(mask, list | tuple) else advantages


def _fill(
    row: NDArray[np.float32],
    rollout: RolloutResult | float,
    owners: ArrayLike,
    kept: NDArray[np.bool_],
) -> None:
    if not isinstance(rollout, RolloutResult):
        row[kept] = rollout
        return
    advantages = token_advantages(rollout, owners)
    length = len(advantages)
    if length > len(row):
        raise InvalidInputError(f"{length} owners, for {len(row)} columns")
    if kept[length:].any():
        raise InvalidInputError(f"{length} owners, but the mask keeps tokens past them")
    np.copyto(row[:length], advantages, where=kept[:length])


def _checked_owners(owners: ArrayLike, actions: int) -> NDArray[np.int64]:
    indexes = checked_integers(owners, "owners")
    if indexes.min(initial=0) < SHARED or indexes.max(initial=SHARED) >= actions:
        token = int(((indexes < SHARED) | (indexes >= actions)).argmax())
        raise InvalidInputError(
            f"token {token} has owner {indexes[token]}, but the rollout has {actions} actions; "
            f"a shared token has owner {SHARED}"
        )
    return indexes


def _array(values: Any, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values.cpu() if _is_tensor(values) else values)
    except ValueError as error:
        raise InvalidInputError(f"{name}: {error}") from None


def _is_tensor(values: object) -> bool:
    """Tells a torch tensor without importing torch."""
    return hasattr(values, "new_tensor")
