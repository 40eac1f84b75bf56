"""The node agent, its protocol, and the gateway's side of it."""
