"""What kube-scheduler sends to an extender, and what it expects back."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

import msgspec

from coldaisle.config.errors import InputError
from coldaisle.config.names import MAX_SERVERS
from coldaisle.config.site import Site
from coldaisle.controller.placement.work import Work, check_load

GPU = "nvidia.com/gpu"
TOP_SCORE = 10
_T = TypeVar("_T")
_PREFIX = "coldaisle/"
_NULL = msgspec.Raw(b"null")
_QUANTITY = re.compile(
    r"\+?(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE]([-+]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?",
    re.ASCII,
)
_SCALES = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num_kMGTPE", -3)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}
_Name = Annotated[str, msgspec.Meta(max_length=253)]
_Namespace = Annotated[str, msgspec.Meta(max_length=63)]


class _Metadata(msgspec.Struct):
    name: _Name
    namespace: _Namespace = "default"
    annotations: dict[str, str] | None = None


class _Resources(msgspec.Struct):
    limits: dict[str, Any] | None = None
    requests: dict[str, Any] | None = None


class _Container(msgspec.Struct, rename="camel"):
    resources: _Resources | None = None
    restart_policy: str | None = None


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container]
    init_containers: list[_Container] | None = None


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec


class _NodeMetadata(msgspec.Struct):
    name: _Name


class _Node(msgspec.Struct):
    metadata: _NodeMetadata


class _NodeList(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


@dataclass(frozen=True)
class Call:
    pod: str
    """Its namespace and name, as dcgm-exporter will label its GPUs."""
    work: Work | None
    """None for a pod that wants no GPU."""
    names: list[str]
    nodes: list[msgspec.Raw] | None
    """Whole Node objects, unless the scheduler was told nodeCacheCapable."""

    def filtered(self, refused: dict[str, str]) -> dict[str, object]:
        """In the form that it came in. "Unresolvable" keeps the scheduler from evicting pods."""
        kept = [i for i, name in enumerate(self.names) if name not in refused]
        passed: dict[str, object] = (
            {"NodeNames": [self.names[i] for i in kept]}
            if self.nodes is None
            else {"Nodes": {"items": [self.nodes[i] for i in kept]}}
        )
        reasons = {name: f"coldaisle: {reason}" for name, reason in refused.items()}
        return {**passed, "FailedNodes": {}, "FailedAndUnresolvableNodes": reasons, "Error": ""}

    def scored(self, best_first: list[str]) -> list[dict[str, object]]:
        """Only the best has the top score, so that a tie does not leave the choice to chance."""
        others = max(len(best_first) - 1, 1)
        scores = {
            name: TOP_SCORE - 1 - (TOP_SCORE - 1) * (place - 1) // others if place else TOP_SCORE
            for place, name in enumerate(best_first)
        }
        return [{"Host": name, "Score": scores.get(name, 0)} for name in self.names]


def read_call(body: dict[str, msgspec.Raw], site: Site) -> Call:
    """Raises InputError, naming the field."""
    # Go matches keys in any case, and older schedulers sent them in lower case.
    given = {key.lower(): value for key, value in body.items() if value != _NULL}
    if "pod" not in given:
        raise InputError("Pod: it is missing")
    pod, nodes = _decode(given["pod"], _Pod, "Pod"), None
    if "nodenames" in given:
        names = _decode(given["nodenames"], list[_Name], "NodeNames")
    elif "nodes" in given:
        nodes = _decode(given["nodes"], _NodeList, "Nodes").items or []
        listed = enumerate(nodes[: MAX_SERVERS + 1])
        names = [_decode(node, _Node, f"Nodes.items[{i}]").metadata.name for i, node in listed]
    else:
        raise InputError("Nodes: it is missing, and so is NodeNames")
    if len(names) > MAX_SERVERS:
        raise InputError(f"Nodes: there are more than {MAX_SERVERS:,}")
    return Call(f"{pod.metadata.namespace}/{pod.metadata.name}", _work(pod, site), names, nodes)


def _decode(text: msgspec.Raw, kind: type[_T], field: str) -> _T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        problem, _, place = str(error).partition(" - at `$")
        raise InputError(f"{field}{place.rstrip('`')}: {problem}") from None


def _work(pod: _Pod, site: Site) -> Work | None:
    if not (gpus := _pod_gpus(pod.spec)):
        return None
    name, namespace = pod.metadata.name, pod.metadata.namespace
    notes = pod.metadata.annotations or {}
    pools = (pool.pods for pool in site.pools.values() if pool.pods)
    served = any(own.namespace == namespace and fnmatchcase(name, own.names) for own in pools)
    steerable = notes.get(f"{_PREFIX}steerable", str(served)).strip().lower()
    if steerable not in ("true", "false"):
        raise InputError(f"{_annotation('steerable')}: {steerable[:40]!r} is not true or false")
    load, hours = _numbers(notes, "load"), _numbers(notes, "hours")
    if load:
        check_load(_annotation("load"), load)
    if hours and not (len(hours) == 1 and 0 < hours[0] < float("inf")):
        raise InputError(f"{_annotation('hours')}: it is not one number above 0")
    return Work(namespace, steerable == "true", 1, gpus, hours[0] if hours else None, load)


def _annotation(key: str) -> str:
    return f"Pod.metadata.annotations[{_PREFIX}{key}]"


def _numbers(notes: dict[str, str], key: str) -> tuple[float, ...]:
    text = notes.get(_PREFIX + key)
    try:
        return () if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{_annotation(key)}: {str(text)[:40]!r} is not a number") from None


def _pod_gpus(spec: _Spec) -> int:
    """As the scheduler counts: init containers run in turn, but a sidecar stays."""
    sidecars = starting = 0
    for i, container in enumerate(spec.init_containers or ()):
        gpus = _gpus(container, f"Pod.spec.initContainers[{i}]")
        starting = max(starting, sidecars + gpus)
        sidecars += gpus * (container.restart_policy == "Always")
    running = sum(_gpus(c, f"Pod.spec.containers[{i}]") for i, c in enumerate(spec.containers))
    return max(starting, sidecars + running)


def _gpus(container: _Container, field: str) -> int:
    resources = container.resources or _Resources()
    for kind, amounts in ("requests", resources.requests), ("limits", resources.limits):
        if amounts and GPU in amounts:
            text = str(amounts[GPU])
            if match := _QUANTITY.fullmatch(text.strip()):
                number, exponent, suffix = match.groups()
                count = Decimal(number).scaleb(int(exponent or 0)) * _SCALES.get(suffix, 1)
                if count == int(count):
                    return int(count)
            place = f"{field}.resources.{kind}[{GPU}]"
            raise InputError(f"{place}: {text[:40]!r} is not a whole number of GPUs")
    return 0
