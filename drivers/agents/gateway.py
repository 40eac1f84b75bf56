"""The gateway's side of the node agents. The agent itself imports none of this."""

from coldaisle.drivers.agents.discovery import probe_agents
from coldaisle.drivers.agents.release import release_agents
from coldaisle.drivers.agents.source import AgentSource
from coldaisle.drivers.agents.writer import AgentWriter

__all__ = ["AgentSource", "AgentWriter", "probe_agents", "release_agents"]
