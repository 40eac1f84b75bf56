"""Serving instances on given GPUs, and the Kubernetes pods that become such instances."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from coldaisle.config.names import expand_names
from coldaisle.config.section import Section

DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
"""Nothing in one can end a host's name or a path's segment."""

_Indices = tuple[Annotated[int, Field(ge=0, strict=True)], ...]


class ListedInstance(Section):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    """With `{name}` in it, each server in `gpus` has its own instance. Without, they share."""
    pool: str
    metrics: str
    """Its URL, in which `{name}` is its first server's name."""
    gpus: Annotated[dict[str, _Indices], Field(min_length=1)]
    """GPU indices, by a server's name or a range of them."""

    def each(self) -> Iterator[tuple[str, list[tuple[str, int]]]]:
        """Each instance's name, and its GPUs by server and index. Raises ValueError."""
        shared = []
        for pattern, indices in self.gpus.items():
            for server in expand_names(pattern):
                gpus = [(server, index) for index in indices]
                if "{name}" in self.name:
                    yield self.name.replace("{name}", server), gpus
                else:
                    shared += gpus
        if shared:
            yield self.name, shared


class Pods(Section):
    """A pool's own pods, among those in dcgm-exporter's labels."""

    namespace: Annotated[str, Field(pattern=f"^{DNS_LABEL}$")]
    names: Annotated[str, Field(min_length=1, max_length=200)]
    """A pattern such as "chat-*"."""
    metrics: str
    """A URL, in which `{pod}` is the pod's name and `{name}` its server's."""


def short_name(name: str) -> str:
    """A pod is known to its router without its namespace."""
    return name.rpartition("/")[2]
