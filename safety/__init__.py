"""Everything between a proposal and a write. Nothing here is learned or optimised."""
