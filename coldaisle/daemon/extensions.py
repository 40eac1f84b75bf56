"""What the gateway serves besides its own API."""

from coldaisle.web.app import Extension

EXTENSIONS: tuple[Extension, ...] = ()
