"""The loop's memory, carried to a layout that differs only in its serving instances."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from coldaisle.config.layout import Layout
from coldaisle.loop import Loop, LoopState


def carried_state(new: Loop, old: Loop) -> LoopState:
    """An instance that is new or has changed starts afresh. All else is as `old` remembers it."""
    if new.layout.instances == old.layout.instances:
        return old.state
    before = {instance: i for i, instance in enumerate(old.layout.instances)}
    origin = np.array([before.get(instance, -1) for instance in new.layout.instances], np.int64)
    kept = np.flatnonzero(origin >= 0)

    # An axis runs over instances if it is empty in a site with none. Found so, no list of arrays
    # has to be kept in step with the controller, and no count is mistaken for an equal one.
    site = new.layout.site
    idle = tuple(group.model_copy(update={"metrics": ()}) for group in site.servers)
    without = Loop(Layout(site.model_copy(update={"servers": idle, "instances": ()})))

    def carry(was: Any, fresh: Any, bare: Any) -> Any:
        if type(was) is not type(fresh):
            return was
        if is_dataclass(was) and not isinstance(was, type):
            names = (field.name for field in fields(was))
            parts = {n: carry(getattr(was, n), getattr(fresh, n), getattr(bare, n)) for n in names}
            return replace(was, **parts)
        if isinstance(was, tuple) and len(was) == len(fresh) == len(bare):
            return tuple(map(carry, was, fresh, bare))
        if isinstance(was, np.ndarray) and 0 in bare.shape:
            for axis, sizes in enumerate(zip(was.shape, fresh.shape, bare.shape, strict=True)):
                if sizes == (len(before), len(origin), 0):
                    merged = fresh.copy()
                    merged.swapaxes(0, axis)[kept] = was.swapaxes(0, axis)[origin[kept]]
                    return merged
        return was

    state: LoopState = carry(old.state, new.state, without.state)
    return state
