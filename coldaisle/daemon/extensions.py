"""What the gateway serves besides its own API."""

from coldaisle.placement import routes as placement
from coldaisle.web.app import Extension

EXTENSIONS: tuple[Extension, ...] = (placement.mount,)
